"""Several nodes behind one coordinator, on a fake clock, with links that lag."""

from harness.agent import orders, process_events, protocol
from harness.agent.coordinator.hub import Hub
from harness.agent.spec import AttemptSpec, PytestSpec, share_out
from harness.verdicts.attempt.recorder import AttemptRecorder
from harness.verdicts.job.judging import judge

# Each node's clock has its own origin.
ORIGINS = (5000, -70)


class Attempt:
    """Two nodes with one rank each, which have just started the test `t`."""

    def __init__(self):
        spec = AttemptSpec(timeout=10, startup_timeout=60, grace=5, ranks=2, nodes=["a", "b"])
        self.now = 0.0
        self.orders = []
        self.recorder = AttemptRecorder(1, spec)
        self.hub = Hub(spec, 0, self.recorder.feed, lambda *order: self.orders.append(order))
        for node in (0, 1):
            self.say(node, protocol.LauncherStarted())
            self.say(node, protocol.Launched(node))
            self.say(node, protocol.Collected(node, ["t"], 0, [], [], {}))
        self.start("t")

    def start(self, test):
        for node in (0, 1):
            self.say(node, protocol.Ready(node, test))
        for node in (0, 1):
            self.say(node, protocol.Started(node, test))

    def say(self, node, event, ago=0):
        self.hub.receive(protocol.Stamped(event, node, self.now - ago + ORIGINS[node]), self.now)
        self.now += 0.025
        self.hub.tick(self.now)

    def wait(self, seconds, speaking=(0, 1)):
        for _ in range(int(seconds * 4)):
            self.now += 0.25 - 0.025 * len(speaking)
            for node in speaking:
                self.say(node, protocol.Alive())

    def given(self, kind):
        return [(node, order) for node, order in self.orders if isinstance(order, kind)]

    def answer_halt(self, node):
        halt = dict(self.given(orders.Halt))[node]
        processes = [process_events.ProcessState(index, phase, []) for index, phase in halt.phases]
        self.say(node, process_events.Halted(halt.cause, processes, halt.seconds, halt.detail))


def test_ranks_are_shared_out_in_blocks():
    assert [list(block) for block in share_out(7, 3)] == [[0, 1, 2], [3, 4], [5, 6]]


def test_no_timeout_runs_while_a_node_is_out_of_touch():
    attempt = Attempt()
    attempt.wait(40, speaking=[0])
    attempt.wait(8)
    assert not attempt.given(orders.Halt)
    attempt.wait(2)
    halts = [(node, halt.cause, halt.phases) for node, halt in attempt.given(orders.Halt)]
    assert halts == [(0, "timeout", [(0, "testing")]), (1, "timeout", [(1, "testing")])]


def test_the_end_waits_for_the_stacks_of_every_node():
    attempt = Attempt()
    attempt.wait(11)
    attempt.answer_halt(0)
    assert not attempt.given(orders.End)
    attempt.answer_halt(1)
    assert len(attempt.given(orders.End)) == 2


def test_a_death_leads_though_its_news_comes_after_that_of_the_death_which_it_caused():
    attempt = Attempt()
    attempt.wait(3, speaking=[0])
    attempt.say(0, protocol.Exited(0, -6, by_launcher=False))
    attempt.wait(1, speaking=[0])
    attempt.say(1, protocol.Exited(1, -11, by_launcher=False), ago=1.1)
    attempt.wait(1)
    for node in (0, 1):
        attempt.answer_halt(node)
    test = judge("t", attempt.recorder.runs.by_test()["t"], 2, names_nodes=True)
    assert test.message.startswith("rank 1 on b died of SIGSEGV")


def test_what_a_lost_node_did_to_its_peers_is_forgotten():
    attempt = Attempt()
    for node in (0, 1):
        attempt.say(node, protocol.Finished(node, "t", "passed", "", 0, [], False, []))
    attempt.start("u")
    attempt.say(1, protocol.Finished(1, "u", "passed", "", 0, [], False, []))
    attempt.say(0, protocol.Failed(0, "u", "call", "Connection reset by peer", "", ""))
    attempt.say(0, protocol.Finished(0, "u", "failed", "", 0, [], False, []))
    attempt.wait(1)
    assert list(attempt.recorder.runs.by_test()) == ["t", "u"]
    attempt.recorder.lose_node()
    assert list(attempt.recorder.runs.by_test()) == ["t"]


def test_ranks_that_the_launcher_never_started_are_its_fault():
    spec = AttemptSpec(10, 60, 5, ranks=2, nodes=["a", "b"], pytest=PytestSpec(only_file="f.py"))
    recorder = AttemptRecorder(1, spec)
    states = [process_events.ProcessState(rank, "starting", []) for rank in (0, 1)]
    for event in (protocol.Launched(0), process_events.Halted("timeout", states, 60, "")):
        recorder.feed(protocol.Stamped(event, 0, 0))
    test = judge("f.py", recorder.runs.by_test()["f.py"], 2, names_nodes=True)
    assert (test.cause.category, test.message[:12]) == ("launcher", "rank 1 on b:")
