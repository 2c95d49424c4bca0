import re
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from outputs import assert_same_weights

import clip_distill
from clip_distill.config.training import AugmentationConfig, TrainingConfig
from clip_distill.labels.queries import add_typo, generate_queries
from clip_distill.labels.vocabulary import get_nouns
from clip_distill.recipes import corpus_stage
from clip_distill.training.corpus_builder import CorpusSelection
from clip_distill.training.plan import RunLength, create_plan
from clip_distill.training.sampler import ShardRequest
from clip_distill.training.text_views import create_text_views

CAPTION = "The Zorb is blicking on a flurm ."


def test_queries_are_keywords_phrases_and_general_texts():
    queries = generate_queries([CAPTION], 500)
    derived = {query for query in queries if re.search("zorb|blicking|flurm", query)}
    keywords = {"zorb", "blicking", "flurm", "zorb blicking", "zorb flurm", "blicking flurm", "zorb blicking flurm"}
    assert derived == keywords | {"zorb is blicking", "blicking on a flurm", "zorb is blicking on a flurm"}
    assert len(set(queries) & set(get_nouns())) > 100
    assert sum(len(query.split()) > 3 for query in queries) > 100


def test_a_text_without_spaces_gives_substrings():
    caption = "一个穿着泳装的女人躺在海水里"
    derived = [query for query in generate_queries([caption], 100) if not query.isascii()]
    assert len(derived) > 10
    assert all(query in caption and 4 <= len(query) <= 8 for query in derived)


def test_a_larger_count_extends_the_queries():
    shorter, longer = (generate_queries([CAPTION], count) for count in (50, 200))
    assert longer[: len(shorter)] == shorter
    assert len(longer) > 2 * len(shorter)


def test_withheld_phrases_are_in_no_query():
    texts, pattern = ["two Dogs and a sea-horse", "a dogma"], r"\b(dogs?|sea-horse|chair)\b"
    assert any(re.search(pattern, query) for query in generate_queries(texts, 1000))
    queries = generate_queries(texts, 1000, ["dog", "Sea_Horse", "chairs"])
    assert not any(re.search(pattern, query) for query in queries)
    assert "dogma" in queries


def test_a_typo_is_one_edit_after_the_first_letter_of_a_long_word():
    typos = {add_typo("a lamp 2024", np.random.default_rng(seed)) for seed in range(300)}
    expected = ["lmp", "lap", "lam", "laamp", "lammp", "lampp", "lmap", "lapm", "lsmp", "lanp", "lamo"]
    assert typos == {f"a {word} 2024" for word in expected}
    assert add_typo("a cat", np.random.default_rng(0)) == "a cat"


def create_views(phase, **config):
    sampler = SimpleNamespace(phase=phase, create_rng=lambda label, *keys: np.random.default_rng([len(label), *keys]))
    request = ShardRequest(sampler, 0, np.zeros(400, int), 400)
    return create_text_views([CAPTION], request, AugmentationConfig(**config))


def test_typo_views_keep_their_cached_targets_and_occur_only_in_the_text_phase():
    views = create_views("text", typos=0.25)
    assert 70 < sum(text != CAPTION for text in views.texts) < 130
    assert not views.changed_mask.any()
    assert set(create_views("joint", typos=0.25).texts) == {CAPTION}


def test_the_online_pool_has_the_same_queries_and_withholds_the_same_phrases():
    views = create_views("text", typos=0, general_texts=0.9, withheld=["flurm"])
    replaced = set(np.array(views.texts)[views.replaced_mask])
    assert "zorb blicking" in replaced
    assert replaced & set(get_nouns())
    assert not any("flurm" in text for text in replaced)


@pytest.mark.parametrize(
    ("length", "teacher_seconds", "expected"),
    [
        (RunLength(None, None, 10), 0, 0),  # 640 samples do not cover the 1,000 texts
        (RunLength(None, None, 50), 0, 440),
        (RunLength(None, 3, None), 0, 400),
        (RunLength(None, 30, None), 0, 1000),
        (RunLength(1, None, None), 6, 120),
    ],
)
def test_the_query_count_grows_with_the_budget(length, teacher_seconds, expected):
    plan = create_plan(length, TrainingConfig(phases={"text": 1}), 100, "cpu", 1)
    assert corpus_stage.count_queries(plan, 1000, 0.2, teacher_seconds) == expected


def test_a_run_trains_on_queries_reproducibly(base_config, tmp_path):
    config = {**base_config, "train.phases": {"text": 1}, "steps": 30, "clean.exclude": ["red"]}
    config["augment"] = {"queries": 0.2, "typos": 0.1, "withheld": ["circle"]}
    with mock.patch.object(CorpusSelection, "embed_remaining", wraps=CorpusSelection.embed_remaining) as embed:
        for name in ("cold", "warm"):
            clip_distill.train(**config, out=tmp_path / name)
    dataset = embed.call_args.args[0]
    queries = np.array(dataset.texts)[~dataset.get_paired_mask("text", dataset.positive_pairs)]
    assert len(queries) > 15
    assert not any(re.search(r"\b(red|circle)\b", query) for query in queries)
    assert_same_weights(tmp_path / "cold", tmp_path / "warm")
