"""Having a new node compute, and exchange the result with a node that works, before training halts for it."""

import itertools
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass

from elastic_fsdp.cluster.driver.members.generation import Generation
from elastic_fsdp.cluster.driver.members.worker_pool import Group, State, Worker, WorkerPool
from elastic_fsdp.cluster.interfaces import SlotProvider
from elastic_fsdp.cluster.messages import PROOF_TIMEOUT, Prove, Proved
from elastic_fsdp.text import duration

_AT_ONCE = 32


@dataclass
class _Proof:
    group: Group
    witness: Worker
    began: float
    rendezvous: ExitStack
    awaited: int
    problem: str | None = None


class Proofs:
    def __init__(self, workers: WorkerPool, provider: SlotProvider) -> None:
        self._workers = workers
        self._provider = provider
        self._proofs: dict[int, _Proof] = {}
        self._ids = itertools.count()

    def record(self, report: Proved) -> None:
        if proof := self._proofs.get(report.proof):
            proof.awaited -= 1
            proof.problem = proof.problem or report.problem

    def poll(self, training: Generation | None, now: float) -> Iterator[tuple[Group, str]]:
        """Begin the proofs that are due, and yield each group that has failed its own, with the reason."""
        groups = self._workers.groups
        passed = []
        for id_, proof in list(self._proofs.items()):
            if now - proof.began > 2 * PROOF_TIMEOUT:
                proof.problem = proof.problem or f"it gave no result within {duration(2 * PROOF_TIMEOUT)}"
            # A witness that has gone, or has left a generation meanwhile, shows nothing.
            void = training is None or proof.group.id not in groups or proof.witness.group.id not in groups
            if void or proof.problem or not proof.awaited:
                self._proofs.pop(id_).rendezvous.close()
                if not void and proof.problem:
                    yield proof.group, proof.problem
                elif not void:
                    passed.append(proof.group.node)
        self._workers.prove(passed)
        if training:
            known = self._workers.proven | {proof.group.node for proof in self._proofs.values()}
            new = {group.node: group for group in groups.values() if group.node not in known and _is_idle(group)}
            for group in itertools.islice(new.values(), _AT_ONCE - len(self._proofs)):
                self._begin(group, training, now)

    def close(self) -> None:
        while self._proofs:
            self._proofs.popitem()[1].rendezvous.close()

    def _begin(self, group: Group, training: Generation, now: float) -> None:
        id_ = next(self._ids)
        member = training.workers[id_ % training.size]
        witness = next(iter(self._workers.idle_at(member.slot)), member)
        workers = [witness, *group.workers.values()]
        proof = self._proofs[id_] = _Proof(group, witness, now, ExitStack(), awaited=len(workers))
        rendezvous = proof.rendezvous.enter_context(self._provider.rendezvous())
        for rank, worker in enumerate(workers):
            self._workers.send(worker, Prove(id_, rendezvous, rank, len(workers)))


def _is_idle(group: Group) -> bool:
    return all(worker.state is State.IDLE for worker in group.workers.values())
