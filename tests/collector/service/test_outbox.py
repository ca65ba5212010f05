"""What becomes of a message whose destination is slow, down or gone."""

from tailgauge.alerts.messages import new_message, trial_messages
from tailgauge.model.alerts import Event
from tailgauge.store import outbox
from tests.support.compliance import FIRST_TOKEN, events, told, webhook
from tests.support.payloads import T0, span
from tests.support.programs import eventually
from tests.support.receivers import receiver


def post(watch, destination="hook"):
    """An alert and its resolve."""
    with watch.database.transaction() as connection:
        for message in trial_messages(None, watch.now_us()):
            outbox.enqueue(connection, destination, message)


def wait(watch, seconds):
    watch.now += seconds
    watch.deliver()


def test_retries_keep_their_id_and_a_resolve_never_overtakes(start, hook):
    watch, hook.status = start(webhook(hook.url)), 503
    post(watch)
    for seconds in (0, 1, 1, 4, 1):
        wait(watch, seconds)

    assert [(one.state, one.attempts) for one in watch.log()] == [("pending", 3), ("pending", 0)]
    assert "503" in watch.log()[0].detail

    hook.status = 200
    wait(watch, 15)
    assert events(hook) == ["firing", "resolved"]
    assert len({request.headers["webhook-id"] for request in hook.requests[:4]}) == 1


def test_retry_after_holds_back_the_other_messages_too(start, hook):
    watch, hook.status, hook.headers = start(webhook(hook.url)), 429, {"Retry-After": "90"}
    post(watch)
    post(watch)
    wait(watch, 0)
    hook.status = 200

    wait(watch, 89)
    assert len(hook.requests) == 1
    wait(watch, 1)
    assert len(told(hook)) == 4


def test_after_a_day_it_is_given_up_and_that_is_said(start, hook):
    watch, hook.status = start(webhook(hook.url)), 500
    post(watch)
    wait(watch, 0)

    wait(watch, 86400)

    assert [one.state for one in watch.log()] == ["failed", "failed"]
    assert any("The last message to hook failed" in text for text in watch.compliance.alerts().problems)


def test_a_message_whose_courier_died_is_sent_when_the_lease_ends(start, hook):
    watch = start(webhook(hook.url))
    post(watch)
    with watch.database.transaction() as connection:
        outbox.claim(connection, "hook", watch.now_us(), 20_000_000)

    wait(watch, 19)
    assert hook.requests == []
    wait(watch, 1)
    assert events(hook) == ["firing", "resolved"]


def test_a_destination_that_hangs_delays_no_other(start, hook):
    with receiver() as dead:
        dead.hanging = True
        watch = start(webhook(dead.url, "dead") + webhook(hook.url))
        with watch.compliance.running():
            post(watch, "dead")
            dead.wait_for(1)
            post(watch)

            hook.wait_for(2)
            assert [(one.attempts, one.detail) for one in watch.log()[:2]] == [(1, None), (0, None)]
            dead.hanging = False
            eventually(lambda: {one.state for one in watch.log()} == {"delivered"})


def test_alerts_of_a_group_share_one_message(start, hook):
    watch = start(FIRST_TOKEN + webhook(hook.url) + '[[route]]\nto = "hook"\ngroup_wait = "30s"')
    for name in ("chat", "code"):
        watch.send([span(T0 - n, ttft=3.0) for n in range(30)], service_name=name)
        watch.run("counting", "check of objectives")
        wait(watch, 10)
    assert hook.requests == []

    wait(watch, 10)

    assert (len(hook.requests), [alert["labels"]["deployment"] for _, alert in told(hook)]) == (
        1,
        ["chat", "code"],
    )


def test_a_message_to_a_removed_destination_waits_a_day_for_its_return(start):
    watch = start("")
    with watch.database.transaction() as connection:
        alerts = trial_messages(None, watch.now_us())[0].alerts
        outbox.enqueue(connection, "gone", new_message(Event.FIRING, watch.now_us(), alerts))

    states = []
    for watch.now in (T0 + 86000, T0 + 86500):
        watch.run("budgets")
        states.append(watch.log()[0].state)

    assert states == ["pending", "failed"]
