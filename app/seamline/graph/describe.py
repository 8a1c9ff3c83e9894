"""What the API says about an uploaded model."""

from __future__ import annotations

from collections import Counter
from pathlib import Path

import onnx_ir as ir

from seamline.collector import collector_paused
from seamline.graph.analysis import Analysis, analyse
from seamline.graph.dependent_dims import dependent_dims, in_free_dims, may_have_dependent_dims
from seamline.graph.edges import name_of, operator_of
from seamline.graph.kv_cache import appended, find_kv_cache
from seamline.graph.load import load, uploaded_versions
from seamline.graph.normalise import normalise
from seamline.graph.types import describe_tensor, weight_bytes
from seamline.schema.config import PipelineConfig
from seamline.schema.description import Inspection, ModelDescription


def inspect(path: Path, workspace: Path, config: PipelineConfig) -> Inspection:
    with collector_paused():
        uploaded = load(path, workspace, config)
        normalised = normalise(uploaded, config, fold=False)
        inspection = outline(uploaded, normalised)
        analysis = analyse(normalised)
        return with_dependence(_with_relations(inspection, analysis), analysis)


def outline(uploaded: ir.Model, normalised: ir.Model) -> Inspection:
    """All that needs no shape inference."""
    graph, versions = uploaded.graph, uploaded_versions(uploaded)
    weights = (value for each in normalised.graphs() for value in each.initializers.values())
    description = ModelDescription(
        inputs=tuple(map(describe_tensor, graph.inputs)),
        outputs=tuple(map(describe_tensor, graph.outputs)),
        opsets={domain or "ai.onnx": version for domain, version in versions.opsets.items()},
        ir_version=versions.ir_version,
        producer=" ".join(filter(None, (uploaded.producer_name, uploaded.producer_version))),
        nodes=len(graph),
        operators=dict(Counter(map(operator_of, graph)).most_common()),
        weight_bytes=sum(map(weight_bytes, weights)),
        has_data_dependent_shapes=False,
    )
    tensors = (
        value.name for model in (uploaded, normalised) for node in model.graph for value in node.outputs
    )
    return Inspection(
        description=description,
        tensor_names=tuple(dict.fromkeys(filter(None, tensors))),
        node_names=tuple(map(name_of, graph)),
    )


def with_relations(inspection: Inspection, normalised: ir.Model) -> Inspection:
    """With the cache and the dependent dimensions. Only a model that may have any is analysed."""
    return _with_relations(inspection, analyse(normalised.clone())) if _may_relate(normalised) else inspection


def _may_relate(model: ir.Model) -> bool:
    return may_have_dependent_dims(model.graph) or bool(appended(model.graph))


def _with_relations(inspection: Inspection, analysis: Analysis) -> Inspection:
    if not _may_relate(analysis.model):
        return inspection
    cache = find_kv_cache(analysis)
    dependent = dependent_dims(analysis, cache)
    return _updated(inspection, kv_cache=cache and in_free_dims(cache, dependent), dependent_dims=dependent)


def with_dependence(inspection: Inspection, analysis: Analysis) -> Inspection:
    ops = tuple(sorted({operator_of(node) for node in analysis.sources}))
    return _updated(inspection, has_data_dependent_shapes=bool(ops), data_dependent_ops=ops)


def _updated(inspection: Inspection, **found: object) -> Inspection:
    return inspection.model_copy(update={"description": inspection.description.model_copy(update=found)})
