"""Runs a plan's engines on their Ray nodes at the same time, and gathers one run folder."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from harness.conditions import hardware_of
from harness.load.cluster import ClusterSite, join
from harness.load.pool import PATIENCE_S
from harness.load.worker_process import WorkerLost
from harness.plan.schedule import Schedule
from harness.plan.schema import PlannedEngine
from harness.plan.steps import LoadStep
from harness.progress import Progress
from harness.results.folder import write_atomically
from harness.results.run import Environment, Results
from harness.run import cells
from harness.run.agreement_check import judge_agreement
from harness.run.journal import Journal
from harness.run.ray.agent import Agent, Assignment, More, Update

Group = Sequence[PlannedEngine]


async def run_on_nodes(schedule: Schedule, journal: Journal, timed: bool) -> None:
    assert schedule.plan.ray is not None
    cluster = await join(schedule.plan.ray)
    try:
        node_ids = cluster.find([group[0].node or "" for group in schedule.groups])
        driver = _Driver(schedule, journal, cluster, timed)
        async with asyncio.TaskGroup() as tasks:
            for node_id, group in zip(node_ids, schedule.groups, strict=True):
                tasks.create_task(driver.run_node(node_id, group))
    finally:
        cluster.close()
    if schedule.plan.agreement:
        judge_agreement(journal)


@dataclass
class _Driver:
    """Gives each node its engines, and gathers what they send back."""

    schedule: Schedule
    journal: Journal
    cluster: ClusterSite
    timed: bool
    machines: dict[str, Environment] = field(default_factory=dict)  # By node id.

    async def run_node(self, node_id: str, group: Group) -> None:
        agent = self.cluster.take_over(node_id, Agent, PATIENCE_S)
        question: Assignment | More = self._assignment(group)
        update = Update()
        try:
            while not update.done:
                update, question = await agent.ask(question, Update), More()
                if update.results:
                    self.machines[node_id] = update.results.environment
                    self._merge(group, update.results, update.files)
                    self._describe(group, update.results.environment)
                if update.progress:
                    self.journal.tell(update.progress)
            error = update.error
        except WorkerLost as lost:
            error = str(lost)
        finally:
            await agent.close()
        if error:
            self._fail_the_rest(group, f"The node {group[0].node} failed: {error.rstrip('.')}.")

    def _assignment(self, group: Group) -> Assignment:
        """Build a node's part of the plan. The node sends the load itself, without Ray."""
        engines = tuple(replace(engine, node=None) for engine in group)
        steps, fidelity = self.schedule.steps, self.schedule.measures_fidelity
        return Assignment(
            plan=replace(
                self.schedule.plan, engines=engines, ray=None, quant=(), fidelity=fidelity
            ),
            steps=tuple(LoadStep(s.planned, s.workload, replace(s.load, ray=None)) for s in steps),
            so_far=self.journal.results,
            timed=self.timed,
        )

    def _merge(self, group: Group, theirs: Results, files: dict[str, bytes]) -> None:
        journal, labels = self.journal, {engine.label for engine in group}
        for name, content in files.items():
            path = journal.folder / name
            if path.resolve().is_relative_to(journal.folder.resolve()):
                path.parent.mkdir(parents=True, exist_ok=True)
                write_atomically(path, content)
        ours = journal.results
        known = {cell.key for cell in ours.cells}
        profiles = {profile.trace: profile for profile in (*ours.profiles, *theirs.profiles)}
        journal.change(
            cells=(*ours.cells, *(cell for cell in theirs.cells if cell.key not in known)),
            profiles=tuple(profiles.values()),
            notes=tuple(dict.fromkeys((*ours.notes, *theirs.notes))),
        )
        node = hardware_of(theirs.environment)
        for record in theirs.environment.engines:
            if record.label in labels:
                settings = record.settings | {"node": group[0].node or ""}
                journal.set_engine(replace(record, settings=settings, node=record.node or node))

    def _describe(self, group: Group, new: Environment) -> None:
        """Record the nodes' hardware in the environment, in place of this machine's."""
        whole, machines = self.journal.results.environment, self.machines.values()
        cores = {machine.cpu_count for machine in machines}
        environment = replace(
            whole,
            dtype=whole.dtype or new.dtype,
            cpu=" / ".join(sorted({machine.cpu or "unknown" for machine in machines})),
            cpu_count=new.cpu_count if len(cores) == 1 else None,
            gpus=tuple(sorted(gpu for machine in machines for gpu in machine.gpus)),
            alternated=whole.alternated and new.alternated,
        )
        self.journal.change(environment=environment)
        hardware = ", ".join((f"{new.cpu_count} cores of {new.cpu}", *new.gpus))
        labels = " and ".join(engine.label for engine in group)
        self.journal.note(f"{labels} ran on the node {group[0].node}: {hardware}.")

    def _fail_the_rest(self, group: Group, reason: str) -> None:
        journal, labels = self.journal, {engine.label for engine in group}
        journal.tell(Progress(stage="", note=reason))
        for record in journal.results.environment.engines:
            if record.label in labels:
                journal.set_engine(replace(record, error=record.error or reason))
        repeats = range(self.schedule.plan.repeats if self.timed else 0)
        for planned in self.schedule.cells(group, repeats):
            if not journal.find(planned):
                blank = cells.blank(planned)
                journal.add_cell(cells.with_fault(blank, cells.ENGINE_FAILED, reason))
