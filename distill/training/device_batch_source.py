"""The `BatchSource` that augments whole batches of images on the device, and keeps the images there if they fit."""

from functools import cached_property

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from clip_distill.data.dataset import Indices
from clip_distill.logging import create_progress_bar
from clip_distill.models.towers import DualEncoder
from clip_distill.students.model import Student
from clip_distill.training.batch import TowerInputs
from clip_distill.training.batch_source import BatchConfig, BatchSource, PreparedViews, request_all_views
from clip_distill.training.corpus import Corpus
from clip_distill.training.device_augmentation import augment_batch, resize_to_uint8, sample_view_parameters
from clip_distill.training.image_cache import ImageCache, stack_images
from clip_distill.training.sampler import ShardRequest
from clip_distill.training.transfer import fits_on_gpu, upload_array

_DECODE_BATCH_SIZE = 512


class DeviceBatchSource(BatchSource):
    """Images are decoded once at the larger of the student's and the online teacher's resolutions.

    If they do not fit on the device, each step uploads its own from the host's `ImageCache`.
    """

    def __init__(
        self, corpus: Corpus, student: Student, online_teacher: DualEncoder | None, config: BatchConfig
    ) -> None:
        super().__init__(corpus, student, online_teacher, config)
        towers = [student.image, online_teacher.image] if online_teacher else [student.image]
        self._output_sizes = [tower.preprocess.size for tower in towers]
        self._size, image_refs = max(self._output_sizes), corpus.dataset.image_refs
        byte_count, host_gigabytes = len(image_refs) * 3 * self._size**2, config.training.pixel_memory
        if self._device.type == "cpu":
            self._is_resident = byte_count <= 1e9 * host_gigabytes
        else:
            self._is_resident = fits_on_gpu(byte_count, self._device)
        preprocess = student.image.preprocess.with_size(self._size)
        self._host_images = ImageCache(image_refs, preprocess, 0 if self._is_resident else host_gigabytes)

    @cached_property
    def _resident_images(self) -> Tensor:
        """uint8 (images, size, size, 3). Decoded on first use, so that a text-only run never reads an image."""
        image_count = len(self.corpus.dataset.image_refs)
        images = torch.empty(image_count, self._size, self._size, 3, dtype=torch.uint8, device=self._device)
        with create_progress_bar("Decoding images", image_count, unit="image", leave=False) as bar:
            for start in range(0, image_count, _DECODE_BATCH_SIZE):
                indices = np.arange(start, min(start + _DECODE_BATCH_SIZE, image_count))
                images[start : start + len(indices)] = self._decode_images(indices)
                bar.update(len(indices))
        return images

    def _decode_images(self, indices: Indices) -> Tensor:
        return stack_images(self._host_images.load_image, indices, self._size)

    def _load_plain_images(self, indices: Indices) -> Tensor:
        if self._is_resident:
            pixels = self._resident_images[upload_array(indices, self._device)]
        else:
            pixels = self._decode_images(indices).to(self._device)
        return resize_to_uint8(pixels.permute(0, 3, 1, 2).float(), self._output_sizes[0])

    def _prepare_images(self, request: ShardRequest) -> PreparedViews:
        """Mixup blends each image with the one before it in the batch, so a shard also needs those images."""
        sampler, step, indices, _ = request
        augmentation, shard, item_count = self._config.augmentation, request.shard, len(indices)
        parameters = sample_view_parameters(
            augmentation, self.corpus.can_flip(indices), sampler.create_rng("device views", step)
        )
        positions, composition = shard, None
        mixup_inputs: TowerInputs = ()
        if augmentation.mixup:
            rng, own = sampler.create_rng("mixup", step), np.arange(item_count)
            is_mixed = rng.random(item_count) < augmentation.mixup
            fractions = (rng.uniform(0, 0.5, item_count) * is_mixed).astype(np.float32)
            previous = (own - 1) % item_count
            coordinates = np.tile(own, 2), np.concatenate([own, previous])
            composition = csr_array((np.concatenate([1 - fractions, fractions]), coordinates), (item_count,) * 2)
            positions, sources = np.unique(np.stack([shard, previous[shard]]), return_inverse=True)
            mixup_inputs = torch.from_numpy(sources), torch.from_numpy(fractions[shard])
        selected = indices[positions]
        images = torch.from_numpy(selected) if self._is_resident else self._decode_images(selected)
        inputs = images, torch.from_numpy(parameters[positions]), *mixup_inputs, *self._sample_feature_mask(request)
        return PreparedViews(inputs, request_all_views(request, ()) if self._online_teacher else None, composition)

    def _complete_images(self, inputs: TowerInputs) -> tuple[TowerInputs, TowerInputs | None]:
        images, parameters, *rest = inputs
        augmentation = self._config.augmentation
        views = augment_batch(self._resident_images[images] if self._is_resident else images, parameters, augmentation)
        if augmentation.mixup:
            (own, previous), fractions, *rest = rest
            views = views[own].lerp_(views[previous], fractions[:, None, None, None])
        resized = {size: resize_to_uint8(views, size) for size in set(self._output_sizes)}
        student_pixels, *teacher_pixels = (resized[size] for size in self._output_sizes)
        return (student_pixels, *rest), tuple(teacher_pixels)
