"""The pools whose workers are forks of a template, which takes milliseconds. Linux only."""

import dataclasses
import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

from benchlib.timing.machine.quotas import usable_memory
from benchlib.timing.processes.base_template import BaseTemplate, shared_base_template
from benchlib.timing.processes.commands import Worker
from benchlib.timing.processes.handles import Process, ProcessLost, TemplateProcess
from benchlib.timing.processes.pool import Pool, ProcessConfig, WorkerHandle
from benchlib.timing.processes.template import Template
from benchlib.timing.spec.environments import Environment
from benchlib.timing.spec.failures import CannotServe
from benchlib.timing.spec.job import Job
from benchlib.timing.spec.records import Outcome
from benchlib.timing.transfer.user_code import UserCode

FORK_IS_SAFE = sys.platform == "linux"

# Kept set-ups wait side by side, within this number and this share of the free memory.
_MAX_KEPT = 64
_KEPT_SHARE_OF_MEMORY = 1 / 3
# Another thread may have slept while it held a lock, such as that of torch's generator.
_FORK_ATTEMPTS = 3
# Libraries that refuse a fork say so. The others meet a socket or a file that `detach` has shut.
_NEEDS_THE_PARENT = re.compile(
    r"\bfork(ed |\(\)|-based)|Bad file descriptor|non-socket|disk I/O error|a child process"
)

Lineage = list[TemplateProcess]  # each is a fork of the one before, and the last forks the workers


class _ForkPool(Pool, ABC):
    can_keep = True

    def __init__(self, job: Job, code: UserCode) -> None:
        super().__init__(job, code)
        self._templates: dict[ProcessConfig, Lineage] = {}
        self._preloaded: list[str] = []
        self._may_preload = True
        self._replaced = 0  # templates that had died
        self._memory_at_start = usable_memory()

    @abstractmethod
    def _start_templates(self, configs: Sequence[ProcessConfig]) -> None:
        """Puts a lineage for each of them into `_templates`."""

    def prepare(self, configs: Sequence[ProcessConfig]) -> None:
        for config in configs:
            self.release(config)
        self._start_templates(configs)
        for config in configs if self._preloaded else ():
            self._templates[config][-1].call(Template.preload, self._preloaded)

    def preload(self, modules: list[str]) -> None:
        if self._may_preload and (new := [m for m in modules if m not in self._preloaded]):
            self._preloaded += new
            usual = [config for config in self._templates if config.kept_case is None]
            if not all(self._templates[c][-1].call(Template.preload, new) for c in usual):
                self._may_preload, self._preloaded = False, []
                self.prepare(usual)

    def keep(self, worker: WorkerHandle, config: ProcessConfig) -> bool:
        assert isinstance(worker, Process)
        is_full = sum(each.kept_case is not None for each in self._templates) >= _MAX_KEPT
        if is_full or not self._has_room() or not worker.call(Worker.keep):
            return False
        parent = self._templates[dataclasses.replace(config, kept_case=None)][-1]
        self.workers.remove(worker)
        lineage = self._templates[config] = [TemplateProcess.of_worker(worker, parent)]
        try:
            lineage.append(lineage[0].fork_template())  # to learn of the set-up's native threads
        except (ProcessLost, CannotServe):
            self.release(config)
        return True

    def has_kept(self, config: ProcessConfig) -> bool:
        return config in self._templates

    def release(self, config: ProcessConfig) -> None:
        for template in reversed(self._templates.pop(config, [])):
            template.close(descendants=True)

    def lost_templates(self) -> int:
        return self._replaced + sum(not each[-1].is_alive() for each in self._templates.values())

    def require_fit(self, outcome: Outcome) -> None:
        super().require_fit(outcome)
        printed = outcome.traceback.partition("Fatal Python error")[0]  # the stack has paths
        words = outcome.reason + (printed if outcome.status == "crashed" else "")
        has_given_up = outcome.reason.startswith(("TimeoutError", "Empty")) and any(
            lineage[-1].lost_threads.runs_python for lineage in self._templates.values()
        )
        if not self.is_last_resort and (has_given_up or _NEEDS_THE_PARENT.search(words)):
            raise CannotServe("the work needs a thread, a file or a socket that a fork would lose")

    def close(self) -> None:
        for config in reversed(list(self._templates)):
            self.release(config)
        super().close()

    def _has_room(self) -> bool:
        return usable_memory() > (1 - _KEPT_SHARE_OF_MEMORY) * self._memory_at_start

    def _template(self, config: ProcessConfig) -> TemplateProcess:
        is_ready = config in self._templates and self._templates[config][-1].is_alive()
        if not is_ready and config.kept_case is None:
            self._replaced += config in self._templates
            self.prepare([config])
        return self._templates[config][-1]

    def _start(self, config: ProcessConfig, log: Path) -> Process[Worker]:
        self.workers.append(self._template(config).fork_worker(log))
        return self.workers[-1]


class CallerForks(_ForkPool):
    """Its templates are forks of the caller, and so have every object, patch and switch of it."""

    place = "fork"

    def __init__(self, job: Job, code: UserCode, may_change_pages: bool) -> None:
        """`may_change_pages` if there are many cases, and none uses the caller's large arrays."""
        super().__init__(job, code)
        self._may_change_pages = may_change_pages

    def _start_templates(self, configs: Sequence[ProcessConfig]) -> None:
        for config in configs:
            for attempts_left in reversed(range(_FORK_ATTEMPTS)):
                template = TemplateProcess.of_caller(self.code, self.new_log())
                self._templates[config] = [template]
                try:
                    template.call(Template.apply_job, self.job_for(config))
                    break
                except CannotServe:
                    self.release(config)
                    if not attempts_left:
                        raise
            if self._may_change_pages:
                template.call(Template.speed_up_forks)


class NewPythonForks(_ForkPool):
    """Its templates are forks of a new Python, and get the code as a pickle.

    With `preloads_code`, they import what the code needs. Otherwise each worker does, which
    serves modules that start threads or CUDA as they are imported.
    """

    def __init__(self, job: Job, code: UserCode, preloads_code: bool) -> None:
        super().__init__(job, code)
        self._preloads_code = preloads_code
        self._other_bases: dict[Environment, BaseTemplate] = {}

    def close(self) -> None:
        super().close()
        for base in self._other_bases.values():
            base.close()

    def _start_templates(self, configs: Sequence[ProcessConfig]) -> None:
        bases = [self._base(config.environment.interpreter) for config in configs]
        lineages = []
        for config, base in zip(configs, bases, strict=True):
            lineages.append(self._templates.setdefault(config, [base.fork_template()]))
            lineages[-1][0].call(Template.apply_job, self.job_for(config), self.code)
        if self._preloads_code:
            try:
                for (template,) in lineages:  # they import at the same time
                    template.send((Template.preload_code, (), {}))
                for lineage in lineages:
                    if not lineage[0].receive():
                        raise CannotServe("an import starts CUDA")
                    lineage.append(lineage[0].fork_template())  # to learn of the imports' threads
            except ProcessLost:
                raise CannotServe("an import ends its process") from None

    def _base(self, interpreter: Environment) -> BaseTemplate:
        if interpreter == Environment():
            return shared_base_template()
        if interpreter not in self._other_bases:
            self._other_bases[interpreter] = BaseTemplate(interpreter)
        return self._other_bases[interpreter]
