"""Starts the processes in which sides run, as forks of the caller or from new interpreters."""

import dataclasses
import itertools
import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

from benchlib.results.records import PlaceName
from benchlib.spec.environments import Environment
from benchlib.spec.failures import CaseFailed
from benchlib.spec.job import Job, ProcessConfig
from benchlib.timing.fork_safety import system_can_fork
from benchlib.timing.host import Host
from benchlib.timing.host_state import HostKind
from benchlib.timing.processes import interpreters
from benchlib.timing.processes.base_template import BaseTemplate, shared_base_template
from benchlib.timing.processes.forking import CannotFork, can_end_openmp_threads
from benchlib.timing.processes.main import become_host
from benchlib.timing.processes.process import Process
from benchlib.timing.processes.template import Template, TemplateProcess
from benchlib.timing.user_code import UserCode

# If a new fork of the caller does not answer within this time, it is waiting for a lock that
# another thread held during the fork.
_FIRST_ANSWER_S = 10.0


class Starter(ABC):
    """Starts hosts by forking them from one template for each thread count and environment."""

    place_name: PlaceName
    forks = True  # False if each host is a new interpreter, which takes seconds to start

    def __init__(self, job: Job, code: UserCode) -> None:
        self._job, self._code = job, code
        self._templates: dict[ProcessConfig, TemplateProcess] = {}
        self._hosts: list[Process[Host]] = []
        self._preloaded: list[str] = []
        self._may_preload = True
        self._log_numbers = itertools.count()

    @abstractmethod
    def _start_template(self, config: ProcessConfig) -> TemplateProcess: ...

    def start_host(self, config: ProcessConfig, kind: HostKind) -> Process[Host]:
        self._hosts = [host for host in self._hosts if not host.is_closed]
        self._hosts.append(self._start_host(config, kind))
        return self._hosts[-1]

    def preload(self, modules: list[str]) -> None:
        """Import the modules in every template.

        If an import starts CUDA, the templates are replaced by ones that preload nothing.
        """
        new = [name for name in modules if name not in self._preloaded]
        if not self._may_preload or not new:
            return
        self._preloaded += new
        templates = self._templates.values()
        forks_can_use_gpu = all(template.call(Template.preload, new) for template in templates)
        if not forks_can_use_gpu:
            self._may_preload = False
            self._preloaded = []
            self._close_templates()

    def stop_recording(self) -> None:
        """End the templates that record the files they open. Their replacements do not record."""
        if self._job.records_imports:
            self._job = dataclasses.replace(self._job, records_imports=False)
            self._close_templates()

    def close(self) -> None:
        self._close_templates()  # this kills their forks too
        for host in self._hosts:
            host.close(descendants=True)

    def _start_host(self, config: ProcessConfig, kind: HostKind) -> Process[Host]:
        return self._template(config).fork_host(kind, self._new_log())

    def _template(self, config: ProcessConfig) -> TemplateProcess:
        template = self._templates.get(config)
        if template is None or not template.is_alive():
            if template is not None:
                template.close()
            template = self._templates[config] = self._start_template(config)
            if self._preloaded and not template.call(Template.preload, self._preloaded):
                # An import has started CUDA, so replace this template. The others stay, because
                # their forks may be in use.
                self._may_preload = False
                self._preloaded = []
                template.close(descendants=True)
                template = self._templates[config] = self._start_template(config)
        return template

    def _close_templates(self) -> None:
        while self._templates:
            _, template = self._templates.popitem()
            template.close(descendants=True)

    def _new_log(self) -> Path:
        return self._job.scratch / f"{os.getpid()}-{id(self):x}-{next(self._log_numbers)}.log"

    def _job_for(self, config: ProcessConfig) -> Job:
        job, environment = self._job, config.environment
        surroundings = job.surroundings._replace(threads=config.threads)
        if environment.without_revision != Environment():  # another Python, or extra variables
            surroundings = surroundings._replace(
                environ=surroundings.environ | dict(environment.variables),
                sys_path=tuple(interpreters.users_folders()),
                keeps_own_path=True,
            )
        return dataclasses.replace(
            job,
            surroundings=surroundings,
            checkout=job.checkouts.get(environment.revision) if environment.revision else None,
        )


class CallerForks(Starter):
    """Forks hosts from the caller, so that they have all of its objects, patches and settings.

    The constructor raises CannotFork if the caller cannot be forked safely.
    """

    place_name: PlaceName = "fork"

    def __init__(self, job: Job, code: UserCode, configs: Sequence[ProcessConfig]) -> None:
        super().__init__(job, code)
        if not can_end_openmp_threads():
            raise CannotFork("the threads of this torch's OpenMP would hang in a fork")
        try:
            for config in dict.fromkeys(configs):
                self._template(config)
        except BaseException:
            self.close()
            raise

    def _start_template(self, config: ProcessConfig) -> TemplateProcess:
        # The template is stored at once, so that `close` ends it even if it fails below.
        template = self._templates[config] = TemplateProcess.of_caller(self._code, self._new_log())
        usual_timeout = template.timeout
        template.timeout = _FIRST_ANSWER_S
        try:
            template.call(Template.apply_job, self._job_for(config))
        except CaseFailed:
            raise CannotFork("another thread of the caller held a lock") from None
        template.timeout = usual_timeout
        return template


class NewPythons(Starter):
    """Starts hosts that receive pickled code. If possible, they are forks of a new interpreter."""

    place_name: PlaceName = "new"

    def __init__(self, job: Job, code: UserCode, configs: Sequence[ProcessConfig]) -> None:
        super().__init__(job, code)
        self.forks = system_can_fork()
        self._bases: dict[Environment, BaseTemplate] = {}
        if self.forks:
            for config in configs:
                self._base(config)  # start all now, so that they import torch in parallel

    def close(self) -> None:
        super().close()
        for base in self._bases.values():
            base.close()

    def _start_host(self, config: ProcessConfig, kind: HostKind) -> Process[Host]:
        if self.forks:
            return super()._start_host(config, kind)
        log = self._new_log()
        host = interpreters.start_host(config.environment.without_revision, log)
        try:
            host.call(become_host, self._job_for(config), self._code, kind, str(log))
        except BaseException:
            host.close()
            raise
        return host

    def _start_template(self, config: ProcessConfig) -> TemplateProcess:
        """Start a template that has imported the user's code, if that is safe.

        If the import starts threads or CUDA, or crashes, each host imports the code itself.
        """
        template = self._fork_base(config)
        try:
            if template.call(Template.preload_code):
                return template
        except CaseFailed:
            pass
        template.close(descendants=True)
        return self._fork_base(config)

    def _fork_base(self, config: ProcessConfig) -> TemplateProcess:
        template = self._templates[config] = self._base(config).fork_template()
        template.call(Template.apply_job, self._job_for(config), self._code)
        return template

    def _base(self, config: ProcessConfig) -> BaseTemplate:
        """Return the base template. Revisions share one, to get the same memory layout."""
        interpreter = config.environment.without_revision
        if interpreter == Environment():  # the caller's own Python and variables
            return shared_base_template()
        if interpreter not in self._bases:
            self._bases[interpreter] = BaseTemplate(interpreter)
        return self._bases[interpreter]
