"""The jobs of the processes on this host: the requests to them, and the handler of each request.

Operation names and reply keys cross releases during a deploy, so they must not change.
"""

import json
from dataclasses import asdict, dataclass

from ..core.errors import JobNotFound, OrdoqError
from ..core.ids import parse_pid
from ..core.job import JobSnapshot
from ..core.records import JobState
from ..ipc.messages import Message
from ..ipc.peers import Peers
from .job_info import JobFilter, JobInfo, JobList, merge_job_lists
from .local_source import LocalSource
from .process_status import build_process_status
from .protocol import Action, ActionResult
lazy from ..django_tasks.results import results


@dataclass(frozen=True)
class PeerSource:
    peers: Peers
    of_all_users: bool = False
    # If set, an action is sent only to the process that issued the job's id.
    issuer_only: bool = False

    def look_up_job(self, job_id: str) -> JobSnapshot:
        reply = self.peers.send_to_issuer("lookup", job_id)
        progress = reply["progress"] and tuple(reply["progress"])
        state = JobState(reply["state"])
        return JobSnapshot(reply["id"], state, reply["attempts"], progress, reply["error"])

    def list_jobs(self, job_filter: JobFilter) -> JobList:
        """List the unpersisted jobs of the processes that respond."""
        encoded_filter = json.dumps([text[:1000] for text in job_filter])
        replies = self.peers.send_to_all("unsaved", encoded_filter, of_all_users=self.of_all_users)
        return merge_job_lists(
            [
                JobList([JobInfo.from_dict(job) for job in reply["jobs"]], reply["count"])
                for _, reply in replies
                if not isinstance(reply, OrdoqError)
            ]
        )

    def apply_action(self, action: Action, target: str | None) -> list[ActionResult]:
        if self.issuer_only and target:
            reply = self.peers.send_to_issuer(action, target)
            return [_parse_action_reply(parse_pid(target), reply)]
        replies = self.peers.send_to_all(action, target, of_all_users=self.of_all_users)
        return [_parse_action_reply(pid, reply) for pid, reply in replies]


def _parse_action_reply(pid: int, reply: Message | OrdoqError) -> ActionResult:
    if isinstance(reply, OrdoqError):
        text = "has no such job" if isinstance(reply, JobNotFound) else str(reply)
        return ActionResult(pid, text, error=reply)
    # The previous release sends "changed" only for a cancel, and never sends "overridden".
    changed = reply.get("changed", True)
    return ActionResult(pid, reply["did"], changed, is_overridden=reply.get("overridden", False))


def handle_request(peers: Peers, operation: str, target: str | None) -> Message:
    """Run a request in this process, and return the reply."""
    queue = peers.queue
    source = LocalSource(queue)
    match operation:
        case "status":
            return dict(build_process_status(peers))
        case "lookup":
            return asdict(source.look_up_job(target or ""))
        case "unsaved":
            return source.list_jobs(JobFilter(*json.loads(target or "[]"))).to_dict()
        case "result":
            return results.get().get_record(target or "").dump()
        case "look":  # The sender has changed rows that this process may own or claim.
            if queue.store is not None:
                queue.store.request_poll()
            return {}
    if operation not in Action:
        raise JobNotFound(f"This process does not support the operation {operation[:40]!r}.")
    (result,) = source.apply_action(Action(operation), target)
    return {"changed": result.changed, "did": result.text, "overridden": result.is_overridden}
