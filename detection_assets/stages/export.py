"""From a measured model to the bundle that can be served."""

from dataclasses import dataclass
from importlib.metadata import version
from typing import Any, Literal, Self

from detection_assets.bars import bar
from detection_assets.inference.predictor import Predictor
from detection_assets.models.kinds import settings_class
from detection_assets.release.bundle import Bundle, calibrate
from detection_assets.release.model import TrainedModel
from detection_assets.release.parity import compare_engines
from detection_assets.settings.card import Calibration, ModelCard, network_folders
from detection_assets.stages import evaluation
from detection_assets.stages.subsets import Subset
from detection_assets.store.stage import Artifact, Facts, Stage, Workspace

_GRAPH_FILE = "graph.onnx"
_PARITY_IMAGES = 48


class GraphFacts(Facts):
    obstacle: str | None  # why the network has no ONNX form


@dataclass(frozen=True)
class TraceGraph(Stage[GraphFacts]):
    """An architecture as ONNX, which serves every retraining of it."""

    revision = 3

    card: ModelCard
    code_versions: dict[str, str]

    @classmethod
    def of(cls, card: ModelCard) -> Self:
        outside_the_graph: dict[str, Any] = {"tta": [], "attribute_thresholds": [], "classes_with_attributes": []}
        outside_the_graph["boxes_from_masks"] = False
        code_versions = {name: version(name) for name in ("torch", "torchvision", "timm", "transformers")}
        code_versions[card.kind] = str(settings_class(card.kind).revision)
        return cls(card.model_copy(update=outside_the_graph), code_versions)

    def run(self, work: Workspace) -> GraphFacts:
        from detection_assets.release import export

        with bar("Tracing the network for ONNX", None):
            return GraphFacts(obstacle=export.trace_graph(self.card, work.folder / _GRAPH_FILE))


class ExportFacts(Facts):
    model: str  # its version
    served_by: Literal["ONNX", "PyTorch"]
    verified: bool
    obstacle: str | None = None
    agreement: float | None = None
    ap_difference: float | None = None


@dataclass(frozen=True)
class Export(Stage[ExportFacts]):
    model: TrainedModel
    calibration: Calibration
    graphs: list[Artifact[GraphFacts]]  # one for each of its networks
    val: Subset  # on which ONNX is compared with PyTorch

    def run(self, work: Workspace) -> ExportFacts:
        self.model.copy_to(work.folder)
        calibrate(work.folder, self.calibration)
        if obstacles := [graph.facts.obstacle for graph in self.graphs if graph.facts.obstacle]:
            return ExportFacts(model=self.model.version, served_by="PyTorch", verified=True, obstacle=obstacles[0])
        from detection_assets.release import export

        for network, graph in zip(network_folders(work.folder), self.graphs, strict=True):
            export.write_onnx(network, graph.folder / _GRAPH_FILE)
        val = self.val.load()
        with_objects = val.images[val.images.image_id.isin(val.instances.image_id.unique())]
        val = val.of_images(with_objects[:_PARITY_IMAGES])
        reference = Predictor(work.folder, engine="torch", device="cpu").predict_listed(val.images, min_score=0)
        served = Predictor(work.folder, engine="onnx").predict_listed(val.images, min_score=0)
        parity = compare_engines(val, reference, served, masks=self.model.card.masks)
        return ExportFacts(
            model=self.model.version,
            served_by="ONNX",
            verified=parity.passed,
            agreement=parity.agreement,
            ap_difference=parity.ap_difference,
        )


class LatencyFacts(Facts):
    latency_ms: float


@dataclass(frozen=True)
class TimeServing(Stage[LatencyFacts]):
    """A bundle as `predict` runs it by default: through ONNX if it has that form, and at its own thresholds."""

    bundle: Bundle
    val: Subset

    def run(self, work: Workspace) -> LatencyFacts:
        predictor = Predictor(self.bundle.folder)
        return LatencyFacts(latency_ms=evaluation.median_latency_ms(predictor, self.val.images(), min_score=None))
