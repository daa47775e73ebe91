"""The device's side of the executor: it takes each step's plan, and returns the result of the step before.

    launch step N+1's drafts and forward pass → read step N's tokens → launch step N+1's sampling

So the device has work while the host reads, and grammars and penalties still see every earlier token.
"""

from concurrent.futures import Future
from dataclasses import dataclass
from weakref import WeakValueDictionary, finalize

from tokenbus.schemas.requests import TokenizedGenerateReqInput
from tokenbus.schemas.status import SettingValues
from tokenbus.stages.executor.lora.peft import AdapterWeights
from tokenbus.stages.executor.sampling.grammar import Constraint, Grammars
from tokenbus.stages.executor.sampling.sampler import Sampled, Sampler
from tokenbus.stages.executor.scheduler.plan import Admission, StepPlan, StepResult
from tokenbus.stages.executor.speculation.drafter import Drafter, Speculation
from tokenbus.stages.executor.worker.device import Allocator
from tokenbus.stages.executor.worker.inputs import SlotState
from tokenbus.stages.executor.worker.runner import Forward, Runner
from tokenbus.stages.executor.worker.staging import HostBlocks, Staging


@dataclass(frozen=True, eq=False)
class Prepared:
    """What a job needs before it can be planned. The worker keeps it for as long as the caller does."""

    grammar: Future[Constraint] | None
    adapter: AdapterWeights | None


class Worker:
    def __init__(self, runner: Runner, sampler: Sampler, grammars: Grammars, drafter: Drafter | None) -> None:
        self.runner = runner
        self.sampler = sampler
        self.speculation = Speculation(drafter, runner, sampler) if drafter else None
        self.adapters = runner.loras.cache if runner.loras else None
        self.staging: Staging | None = None
        """Only in a pool."""
        self._grammars = grammars
        self._prepared: WeakValueDictionary[str, Prepared] = WeakValueDictionary()
        self._slots: dict[int, SlotState] = {}
        self._in_flight: Sampled | None = None
        self._saved: list[tuple[int, HostBlocks | None]] = []

    @property
    def busy(self) -> bool:
        return self._in_flight is not None

    def settings(self) -> SettingValues:
        model, limits = self.runner.model, self.runner.limits
        return {
            "device": str(model.device),
            "dtype": str(model.dtype).removeprefix("torch."),
            "max_num_seqs": limits.slots,
            "max_num_batched_tokens": limits.step_tokens,
            "block_size": limits.block_size,
        }

    def allocate_cache(self, blocks: int, allocate: Allocator) -> None:
        self.runner.allocate_cache(blocks, allocate)
        if self.speculation:
            self.speculation.drafter.allocate_cache(blocks, allocate)

    def warm_up(self) -> None:
        for part in (self.runner, self.sampler, self.speculation):
            if part:
                part.warm_up()
        self.runner.graphs.capture()

    def prepare(self, job: TokenizedGenerateReqInput) -> Prepared:
        """Start to compile the job's grammar. No plan may admit the job until that is done."""
        adapter = self.adapters.held(job.adapter) if self.adapters and job.adapter else None
        if job.adapter and adapter is None:
            raise LookupError("its adapter has not been fetched")
        prepared = Prepared(None if job.sampling.grammar is None else self._grammars.compile(job), adapter)
        if prepared.grammar:  # A job that is stopped meanwhile is not compiled.
            finalize(prepared, prepared.grammar.cancel)
        self._prepared |= {sample.rid: prepared for sample in job.samples}
        return prepared

    def execute(self, plan: StepPlan) -> StepResult | None:
        """Launch this step, and return the result of the one before, if there is one."""
        for slot in plan.freed:
            del self._slots[slot]
        admitted = [self._admit(admission) for admission in plan.admitted]
        if self.runner.states:
            self.runner.states.copy(plan.copies)
        if plan.loads:
            assert self.staging is not None
            for load in plan.loads:
                self.staging.load(load)
        forward = self._forward(plan, admitted) if plan.decodes or plan.prefills else None
        self.sampler.admit(admitted)
        for slot, position in plan.close_thinking:
            self.sampler.close_thinking(self._slots[slot], position)
        result = self._read()
        if forward:
            self._in_flight = self._sample(forward)
        if plan.saves:  # after the sampling, since a drafter writes its KV then
            assert self.staging is not None
            self._saved = [(save.epoch, self.staging.save(save)) for save in plan.saves]
        return result

    def wait(self) -> StepResult | None:
        """The result of the step in flight, if there is one."""
        return self._read()

    def _read(self) -> StepResult | None:
        step, self._in_flight = self._in_flight, None
        if step is None:
            return None
        result = self.sampler.read(step)
        if self._saved:
            result, self._saved = result._replace(saved=self._saved), []
        return result._replace(outlooks=self.speculation.read(step.rows)) if self.speculation else result

    def _forward(self, plan: StepPlan, admitted: list[SlotState]) -> Forward:
        rows = self.runner.stage(plan, admitted, self._slots)
        if self.speculation:
            self.speculation.propose(plan, rows)
        return self.runner.forward(rows, bool(plan.prefills))

    def _sample(self, forward: Forward) -> Sampled:
        if self.speculation is None:
            return self.sampler.sample(forward)
        self.speculation.show_drafts(forward.rows)
        sampled = self.sampler.sample(forward)
        self.speculation.observe(forward)
        return sampled

    def _admit(self, admission: Admission) -> SlotState:
        prepared = self._prepared[admission.rid]
        state = self._slots[admission.slot] = SlotState(
            slot=admission.slot,
            job=admission.job,
            seed=admission.seed,
            output=admission.output,
            close_thinking_at=admission.close_thinking_at,
            next_prompt_logprob=admission.next_prompt_logprob,
            constraint=None if prepared.grammar is None else prepared.grammar.result().copy(),
        )
        if self.runner.loras:
            self.runner.loras.admit(admission.slot, admission.lora_slot, prepared.adapter)
        return state
