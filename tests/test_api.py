import inspect

import clip_distill


def test_functions_with_lazily_imported_types_can_be_inspected():
    functions = clip_distill.load, clip_distill.search, clip_distill.classify, clip_distill.Searcher.search
    leading_parameters = [list(inspect.signature(function).parameters)[:2] for function in functions]
    assert leading_parameters == [["model", "device"], ["index", "query"], ["model", "images"], ["self", "query"]]
