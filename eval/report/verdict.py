"""Format the recommendation and the gate, with the evidence for them."""

from clip_distill.eval.recommendation import (
    TEACHER_NAME,
    find_worst_criterion,
    get_deployed_modalities,
    rank_faster_options,
)
from clip_distill.eval.report.schema import (
    Criterion,
    DeploymentOption,
    Measure,
    Outcome,
    QueryGroupName,
    Report,
)
from clip_distill.eval.report.sections import format_megabytes, format_option, format_percent
from clip_distill.eval.report.table import Table

INCONCLUSIVE_HEADLINE = "Cannot tell"

_SCORE_NAMES: dict[Measure, str] = {
    "retrieval": "mean recall",
    "zero_shot": "top-1 accuracy",
    "agreement": "best images",
}
_GROUP_NAMES: dict[QueryGroupName, str] = {"texts": "your queries", "keywords": "keywords", "typos": "typos"}
_OUTCOME_NAMES: dict[Outcome, str] = {"pass": "yes", "fail": "no", "inconclusive": "cannot tell"}


def get_label(option: DeploymentOption) -> str:
    return format_option(option["model"], option["way"])


def find_worst_set(option: DeploymentOption) -> Criterion:
    """Return the worst criterion among the evaluation sets. The teacher's option has none."""
    return find_worst_criterion([item for item in option["criteria"] if item["source"] == "set"])


def format_recommendation(report: Report) -> tuple[str, str]:
    """Return a headline and its explanation."""
    pick, threshold = report["verdict"]["pick"], report["verdict"]["enough"]
    if pick["kept"] is None:
        return "No verdict", "The teacher itself scores zero here. Check the labels."
    ranked = rank_faster_options(report["verdict"]["options"])
    rejected = ranked[: ranked.index(pick)] if pick in ranked else ranked
    inconclusive = [option for option in rejected if option["outcome"] == "inconclusive"]
    if pick["model"] != TEACHER_NAME:
        headline, sentences = f"Pick: {get_label(pick)}", [_describe_pick(report, pick)]
    elif inconclusive:
        headline = INCONCLUSIVE_HEADLINE
        sentences = [f"There is too little data to show that a faster option keeps {_format_threshold(threshold)}."]
    else:
        headline = "Keep the teacher"
        sentences = [f"Nothing clearly faster keeps {_format_threshold(threshold)} of its {_name_scores(report)}."]
    failed_on_queries = [
        option for option in rejected if option["outcome"] == "fail" and find_worst_set(option)["outcome"] != "fail"
    ]
    sentences += map(_describe_option_rejection, [*inconclusive[:1], *failed_on_queries[:1]])
    return headline, " ".join(sentences)


def format_gate(report: Report) -> str:
    """Describe the result of the gate, which `report` must have."""
    gate = report["gate"]
    title = f"The gate at {format_percent(gate['min_kept'])}"
    failures = [
        f"{format_option(name, gate['way'])}, "
        + (_describe_rejection(gate["criteria"][name]) if name in gate["criteria"] else "is not in the teacher's space")
        for name in gate["failed"]
    ]
    if failures:
        return f"{title} fails: {'; '.join(failures)}."
    warnings = [
        f" It tests only your data: {_describe_option_rejection(option)}"
        for option in report["verdict"]["options"]
        if option["model"] in gate["criteria"] and option["way"] == gate["way"] and option["outcome"] != "pass"
    ]
    return f"{title} passes.{''.join(warnings[:1])}"


def build_decision_tables(report: Report) -> list[Table]:
    """Tabulate the deployment options and their retention on queries, and highlight the recommended option."""
    return [table for table in (_build_options_table(report), _build_queries_table(report)) if table.rows]


def _build_options_table(report: Report) -> Table:
    verdict = report["verdict"]
    rows = {
        get_label(option): [
            _format_estimate(find_worst_set(option)) if option["criteria"] else format_percent(option["kept"]),
            f"{option['faster']['text']:.1f}x",
            f"{option['faster']['image']:.1f}x",
            format_megabytes(option["bytes"]),
            _OUTCOME_NAMES[option["outcome"]] if option["criteria"] else "",
        ]
        for option in verdict["options"]
    }
    sets = [result for result in report["sets"] if not result["drift_only"]]
    galleries = []
    for result in sets:
        image_count = result["gallery"]["images"]
        gallery_size = result["results"][verdict["options"][-1]["model"]]["estimates"]["student"]["gallery"]
        if result["measure"] == "zero_shot":
            galleries.append(f"among {gallery_size:,} classes")
        elif gallery_size > image_count:
            galleries.append(f"in a gallery of {gallery_size:,} images, estimated from {image_count:,}")
        else:
            galleries.append(f"in a gallery of {gallery_size:,} images")
    scope = galleries[0] if len(sets) == 1 else f"on the worst set ({'; '.join(galleries)})"
    note = f"Kept is the retention: the fraction of the teacher's {_name_scores(report)} {scope}, with its 95% "
    note += f"interval. An option qualifies if its lower bounds reach {_format_threshold(verdict['enough'])}, here and "
    note += "on the queries. Speed is for one item. Size counts only the towers that replace the teacher's."
    columns = ["Kept", "Text speed", "Image speed", "Size", "Qualifies"]
    return Table("Deployment options", note, columns, rows, get_label(verdict["pick"]))


def _build_queries_table(report: Report) -> Table:
    groups, rows = next(iter(report["query_estimates"].values())), {}
    for option in report["verdict"]["options"]:
        cells = {item["source"]: _format_estimate(item) for item in option["criteria"] if item["source"] != "set"}
        if cells:
            rows[get_label(option)] = [cells.get(group, "") for group in groups]
    note = "The retention of the top images' relevance, as the teacher scores it."
    if "keywords" in groups:
        note += " Keywords and typos are derived from the held-out texts, unless --texts has enough of your queries."
    if any(estimates.keys() != groups.keys() for estimates in report["query_estimates"].values()):
        note += " The int8 teacher needs neither, since its text embeddings match the teacher's on every subject."
    columns = [f"{_GROUP_NAMES[name].capitalize()} ({group['student']['count']:,})" for name, group in groups.items()]
    return Table("Queries", note, columns, rows, get_label(report["verdict"]["pick"]))


def _describe_pick(report: Report, option: DeploymentOption) -> str:
    modalities, worst_set = get_deployed_modalities(option["way"]), find_worst_set(option)
    speedups = " and ".join(f"{option['faster'][modality]:.1f}x as fast on {modality}s" for modality in modalities)
    reason = f"It keeps {format_percent(worst_set['kept'])} of the teacher's {_name_scores(report)}, and is "
    reason += (
        f"{speedups}. It is the fastest option that is shown to keep {_format_threshold(report['verdict']['enough'])}."
    )
    if option["way"] != "both":
        reason += f" The teacher still embeds the {'images' if option['way'] == 'text' else 'texts'}."
    in_domain, *out_of_domain = (group["top_images"] for group in report["drift"][option["model"]].values())
    if "text" in modalities and out_of_domain:
        reason += f" It finds {in_domain:.0f}% of the teacher's top images for texts like yours, and "
        reason += f"{sum(out_of_domain) / len(out_of_domain):.0f}% for texts on other subjects."
    return reason


def _describe_option_rejection(option: DeploymentOption) -> str:
    return f"{get_label(option)}, {_describe_rejection(find_worst_criterion(option['criteria']))}."


def _describe_rejection(criterion: Criterion) -> str:
    """Return the predicate of a sentence about an option that did not pass `criterion`."""
    data_name = criterion["name"] if criterion["source"] == "set" else _GROUP_NAMES[criterion["source"]]
    result = f"keeps {format_percent(criterion['kept'])} on {data_name}"
    if criterion["required_count"] is None:
        return result
    sample = f"{criterion['count']:,} {criterion['unit']}"
    if criterion["count"] < criterion["min_count"]:
        return f"has only {sample} in {data_name}, which cannot tell: it needs at least {criterion['required_count']:,}"
    if criterion["source"] in ("keywords", "typos"):
        return f"{result}, too close to tell: it needs about {criterion['required_count']:,} of your queries in --texts"
    return f"{result}, but {sample} cannot tell: it needs about {criterion['required_count']:,} that are held out"


def _format_estimate(criterion: Criterion) -> str:
    interval = criterion["interval"]
    if interval is None or criterion["count"] < criterion["min_count"]:
        return format_percent(criterion["kept"])
    return f"{format_percent(criterion['kept'])}\n" + "-".join(format_percent(bound)[:-1] for bound in interval)


def _format_threshold(threshold: float) -> str:
    return f"{100 * threshold:.6g}%"


def _name_scores(report: Report) -> str:
    measures = (result["measure"] for result in report["sets"] if not result["drift_only"])
    return " or ".join(_SCORE_NAMES[measure] for measure in dict.fromkeys(measures))
