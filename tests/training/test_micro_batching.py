import pytest

from clip_distill.training.micro_batching import MicroBatcher


def test_the_runtime_error_of_mps_halves_the_micro_batch():
    batcher = MicroBatcher(8)

    def encode_at_most_two():
        if batcher.size > 2:
            raise RuntimeError("MPS backend out of memory (MPS allocated: 9.00 GB)")
        return batcher.size

    assert batcher.run_with_retry(encode_at_most_two) == 2


def test_another_runtime_error_is_not_retried():
    batcher = MicroBatcher(8)

    def raise_shape_error():
        raise RuntimeError("shape mismatch")

    with pytest.raises(RuntimeError, match="shape mismatch"):
        batcher.run_with_retry(raise_shape_error)
    assert batcher.size == 8
