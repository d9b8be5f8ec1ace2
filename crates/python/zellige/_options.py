"""PopTorch's `Options`, and zellige's own."""

from __future__ import annotations

import copy
import dataclasses
import json
import operator
import os
from importlib import import_module
from pathlib import Path
from typing import Any, ClassVar

import torch

from . import _enums, _habits, _native, _option_sections
from ._distributed import OwnShares, Processes
from ._enums import CommGroupType, OutputMode
from ._native import Error
from ._option_sections import Attribute, Section, positive
from ._popart_options import Popart
from ._strategies import PipelinedExecution, ShardedExecution
from ._target import Target


@dataclasses.dataclass(frozen=True)
class Choices:
    """What `Options` have been told. `settings.rs` reads these fields."""

    target: str | Target | None = None
    tiles: int | None = None
    chips: int | None = None
    replicas: int = 1
    strategy: PipelinedExecution | None = None
    is_distributed: bool = True
    processes: Processes | None = None
    plan: str = "best"
    checked: bool = False
    device_iterations: int = 1
    gradient_accumulation: int = 1
    output_mode: str = "Default"
    output_period: int = 1
    random_seed: int | None = None
    loss_scale: float | None = None
    automatic_loss_scaling: bool = False
    half_gradient_sums: bool = False
    half_partials: bool = False
    stochastic_rounding: bool = False
    floating_point_exceptions: bool = False
    constant_inputs: tuple[str, ...] = ()
    bound_sizes: bool = False
    sums_gradients: bool = False
    divides_gradients_early: bool = False
    synthetic_data: bool = False
    io_tiles: int = 0
    # Each is a chip, and a share of a tile.
    memory_proportions: tuple[tuple[int, float], ...] = ()
    # Each is the fewest elements of such a tensor, if any is one.
    streamed_weights: int | None = None
    streamed_optimizer: int | None = None
    streamed_gradient_sums: int | None = None
    streamed_activations: int | None = None
    sharded_optimizer: int | None = None
    # Each is the user's name for a tensor, PopTorch's, and the output mode and period if it has its own.
    anchors: tuple[tuple[str, str, tuple[str, int] | None], ...] = ()
    # What would change the plans of Graphcore's library, in a way that `"poplibs"` does not follow.
    library_hints: tuple[str, ...] = ()
    # The values of the options that change nothing here, so that they can be read back.
    notes: tuple[tuple[str, Any], ...] = ()

    @property
    def parts(self) -> int:
        """How many parts each argument of a call is cut into."""
        return self.all_parts // (self.processes.count if self.processes else 1)

    @property
    def all_parts(self) -> int:
        """The parts of a call in all processes together."""
        return self.device_iterations * self.gradient_accumulation * self.replicas

    @property
    def updates_apart(self) -> bool:
        """Whether the update is a program of its own, which follows several of the other."""
        return self.gradient_accumulation * self.replicas > 1

    @property
    def is_sharded(self) -> bool:
        return isinstance(self.strategy, ShardedExecution)

    def in_job(self) -> Choices:
        """These choices, with the processes that share the replicas."""
        processes = Processes.of_job() if self.is_distributed and self.replicas > 1 else None
        if processes and self.replicas % processes.count:
            raise Error(f"{processes.count} processes cannot share {self.replicas} replicas equally")
        if processes and self.bound_sizes:
            raise Error("the processes of a job run one program, but under boundSizes each would choose its own")
        return dataclasses.replace(self, processes=processes, strategy=copy.deepcopy(self.strategy))

    def shuffler(self) -> torch.Generator | None:
        """What a loader shuffles with, unless torch's own generator will do."""
        return None if self.random_seed is None else torch.Generator().manual_seed(self.random_seed)

    def own_shares(self, calls: Any) -> Any:
        """A sampler of what this process takes, from one that lists the items of whole calls."""
        return OwnShares(calls, self.processes, self.all_parts // self.replicas) if self.processes else calls

    def settings(self) -> _native.Settings:
        for hint in self.library_hints:
            self.take_hint(hint)
        return _native.Settings(self)

    def take_hint(self, hint: str) -> None:
        """Something that would steer Graphcore's library. The default plan needs no steering."""
        if self.plan == "poplibs":
            raise Error(
                f'{hint} changes the memory and cycles of Graphcore\'s library, and the plan "poplibs" lacks it'
            )
        _native.log(f"{hint} changes nothing, since zellige's own plan weighs memory itself")


class ConfigFileError(Error):
    """A file of options has a line that is no call of one."""


class Options(Section):
    """How a model is compiled and run. Each method returns its object, so calls chain."""

    _IGNORED = frozenset(
        """appendToLocationExcludes autoRoundNumIPUs connectionType
        disableModuleNamescope enableExecutableCaching enableProfiling enableStableNorm logCycleCount logDir
        maxRepeatLogs modelName relaxOptimizerAttributesChecks showCompilationProgressBar sourceLocationExcludes
        syncPattern updatableNamedBuffers useIpuId useIpuModel""".split()
    )
    _ATTRIBUTES: ClassVar = {
        "device_iterations": Attribute("deviceIterations", lambda choices: choices.device_iterations),
        "replication_factor": Attribute("replicationFactor", lambda choices: choices.replicas),
        "random_seed": Attribute("randomSeed", lambda choices: choices.random_seed),
        "output_mode": Attribute("outputMode", lambda choices: OutputMode[choices.output_mode]),
        "output_return_period": Attribute("_output_period", lambda choices: choices.output_period),
        "input_group_size": Attribute("inputReplicaGrouping", lambda _: 1),
        "available_memory_proportion": Attribute(
            "setAvailableMemoryProportion", lambda choices: dict(choices.memory_proportions) or None
        ),
        "auto_round_num_ipus": Attribute("autoRoundNumIPUs", default=False),
        "broadcast_buffers": Attribute("broadcastBuffers", default=True),
        "connection_type": Attribute("connectionType", default=0),
        "ipu_id": Attribute("useIpuId"),
        "log_dir": Attribute("logDir", default="."),
        "max_repeat_logs": Attribute("maxRepeatLogs", default=4),
        "model_name": Attribute("modelName"),
        "sync_pattern": Attribute("syncPattern", default=0),
        "use_model": Attribute("useIpuModel", default=False),
    }

    def __init__(self) -> None:
        super().__init__(self)
        self._choices = Choices()
        self._is_frozen = False
        self.Training = _option_sections.Training(self)
        self.Precision = _option_sections.Precision(self)
        self.Distributed = _option_sections.Distributed(self)
        self.Jit = _option_sections.Jit(self)
        self.TensorLocations = _option_sections.TensorLocations(self)
        self._Popart = Popart(self)
        if _habits.follows_poptorch:
            self.from_json(os.getenv("POPTORCH_DEFAULT_OPTIONS", "{}"))

    @property
    def choices(self) -> Choices:
        return self._choices

    def _with(self, **choices: Any) -> Options:
        self._choose(**choices)
        return self

    def clone(self) -> Options:
        return _options_of(self.choices)

    def frozen(self) -> Options:
        """A copy that refuses changes."""
        twin = self.clone()
        twin._is_frozen = True
        return twin

    def __reduce__(self) -> Any:
        return _options_of, (self.choices,)

    def toDict(self) -> dict[str, Any]:
        return super().toDict() | self.Training.toDict()

    def from_json(self, string: str) -> Options:
        """Calls the methods that a JSON object names, such as `"Training.gradientAccumulation"`, with their values."""
        for path, value in json.loads(string).items():
            arguments = value if isinstance(value, list) else [value]
            operator.attrgetter(path)(self)(*map(_enum_or_itself, arguments))
        return self

    def loadFromFile(self, filepath: str | os.PathLike[str]) -> Options:
        """Runs a file of Python in which each line calls a method, as `deviceIterations(4)` does."""
        lines = (line.strip() for line in Path(filepath).read_text().splitlines())
        code = "\n".join(f"options.{line}" if line and not line.startswith("#") else "" for line in lines)
        try:
            compiled = compile(code, filepath, "exec")
        except SyntaxError as error:
            raise ConfigFileError(f"line {error.lineno} of {filepath}: {error.msg}") from None
        exec(compiled, {"options": self, "poptorch": import_module("zellige"), "torch": torch})  # noqa: S102
        return self

    def useOfflineIpuTarget(self, ipu_version: int = 2) -> Options:
        """Version 1 is the target `mk1`. Version 2 is that of `mk2` and `bow`, and leaves the target as it is."""
        if ipu_version not in (1, 2):
            raise Error(f"zellige has no target for IPU version {ipu_version}")
        return self.target("mk1") if ipu_version == 1 else self

    def deviceIterations(self, iterations: int) -> Options:
        """Runs the model this many times in a call, on equal parts of each argument's first axis."""
        return self._with(device_iterations=positive("deviceIterations", iterations))

    def outputMode(self, mode: OutputMode, output_return_period: int | None = None) -> Options:
        period = positive("the period of EveryN", output_return_period or 0) if mode == OutputMode.EveryN else 1
        return self._with(output_mode=OutputMode(mode).name, output_period=period)

    def _output_period(self, period: int) -> None:
        self.outputMode(self.output_mode, period)

    def defaultOutputMode(self) -> bool:
        return self.choices.output_mode == "Default"

    def anchorTensor(
        self, short_name: str, long_name: str, output_mode: OutputMode | None = None, output_return_period: int = 1
    ) -> Options:
        """Has each call keep a tensor that `getTensorNames` lists, for `getAnchoredTensor(short_name)`."""
        period = output_return_period if output_mode == OutputMode.EveryN else 1
        mode = None if output_mode is None else (OutputMode(output_mode).name, period)
        return self._with(anchors=(*self.choices.anchors, (short_name, long_name, mode)))

    def enableSyntheticData(self, enabled: bool) -> Options:
        """Charges no time for the host's link. The results are still those of the arguments."""
        return self._with(synthetic_data=bool(enabled))

    def setAvailableMemoryProportion(self, available_memory_proportion: dict[str, float]) -> Options:
        """Under `"poplibs"`, the share of a tile that an op's buffers may take on each chip: `{"IPU0": 0.3}`."""
        for key, share in available_memory_proportion.items():
            if not (key.startswith("IPU") and key[3:].isdigit() and share >= 0):
                raise Error(f'a memory proportion is {key!r}: {share!r}, but must be like "IPU0": 0.5')
        shares = ((int(key[3:]), float(share)) for key, share in available_memory_proportion.items())
        return self._with(memory_proportions=tuple(shares))

    def inputReplicaGrouping(self, input_group_size: int, input_group_type: CommGroupType | None = None) -> Options:
        if input_group_size != 1 and input_group_type != CommGroupType.NoGrouping:
            raise Error("each of zellige's replicas has rows of its own; repeat the rows that several are to get")
        return self

    def randomSeed(self, seed: int) -> Options:
        """The seed of dropout and the other random ops. The default comes from torch's."""
        if _habits.follows_poptorch:
            torch.manual_seed(seed)
        return self._with(random_seed=int(seed))

    def replicationFactor(self, replicas: int) -> Options:
        """Runs this many copies of the model, each on its share of the batch, and averages their gradients.

        After `torch.distributed.init_process_group`, they are shared equally among the processes.
        """
        return self._with(replicas=positive("replicationFactor", replicas))

    def setExecutionStrategy(self, strategy: PipelinedExecution) -> Options:
        """Whether a model's blocks overlap, which is the default, or run in turn."""
        if not isinstance(strategy, PipelinedExecution):
            raise Error(f"the strategy is {strategy!r}, but must be a PipelinedExecution or a ShardedExecution")
        return self._with(strategy=strategy)

    def broadcastBuffers(self, enabled: bool = True) -> Options:
        """The first replica's buffers always hold for all."""
        self._note("broadcastBuffers", enabled)
        return self

    def target(self, name_or_path: str | os.PathLike[str] | Target) -> Options:
        """A preset, such as `"bow"`, a target file, or a `Target`."""
        return self._with(target=name_or_path if isinstance(name_or_path, Target) else os.fspath(name_or_path))

    def tiles(self, count: int) -> Options:
        return self._with(tiles=positive("tiles", count))

    def chips(self, count: int) -> Options:
        """Gives each replica this many chips. A model without blocks is spread over all their tiles."""
        return self._with(chips=positive("chips", count))

    def plan(self, name: str) -> Options:
        """`"best"`, or `"poplibs"` for the plans that Graphcore's library has."""
        return self._with(plan=name)

    def checked(self, flag: bool = True) -> Options:
        """Runs on the checked executor, where every tile is a private array of its real size."""
        return self._with(checked=bool(flag))

    def constantInput(self, name: str) -> Options:
        """Makes the argument of `forward` with this name, or a field such as `"data.edge_index"`, part of the program. A new value compiles again."""
        return self._with(constant_inputs=(*self.choices.constant_inputs, name))

    def boundSizes(self, flag: bool = True) -> Options:
        """Keeps room for each size of an argument that changes between calls, so that few programs serve any loader."""
        return self._with(bound_sizes=bool(flag))

    def __repr__(self) -> str:
        return repr(self.choices).replace("Choices", "Options", 1)


def _enum_or_itself(value: Any) -> Any:
    """JSON names a member as `"OutputMode.All"`."""
    kind, _, member = value.partition(".") if isinstance(value, str) else ("", "", "")
    return getattr(getattr(_enums, kind, None), member, value)


def _options_of(choices: Choices) -> Options:
    options = Options()
    options._choices = choices
    return options
