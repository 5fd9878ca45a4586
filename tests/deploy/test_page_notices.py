"""What the live page says when the daemon stops, restarts, is replaced or asks for a token."""

from harness.process import frozen
from tests.deploy.observed import TOKEN, prompt, store


def serve_a_hit(site, tab):
    site.serve()
    with site.client() as client:
        store(client, prompt(1))
        assert client.lookup(prompt(1)) == 128
    tab.visit(site.url())
    assert tab.texts("#notices, #hits") == ["8 of 8 blocks"]


def test_a_password_lets_it_in_and_it_says_when_the_daemon_is_silent(site, tab):
    site.serve(site.token())
    tab.visit(site.url(password=TOKEN))
    assert tab.texts("#notices") == []
    assert tab.texts(".none")[1:] == [
        "No model has blocks or an engine yet.",
        "No engine is attached.",
    ]
    with frozen(site.daemon):
        tab.wait_for("#problem", "The daemon is not answering. These figures are from")
        assert tab.texts("button") == []
    tab.wait_until(lambda: not tab.texts("#notices"), "the thawed daemon")
    site.daemon.kill()
    tab.wait_for("#problem", "The daemon is not answering.")
    site.serve(site.token())
    tab.wait_for("#restarts", "The daemon restarted on ")
    assert tab.texts("#problem") == []


def test_a_restart_between_two_polls_leaves_a_notice_until_it_is_dismissed(site, tab):
    serve_a_hit(site, tab)
    with tab.paused():
        site.serve()
    tab.wait_for("#restarts", "The daemon restarted on ")
    notice = tab.texts("#restarts")
    tab.wait_for_polls(3)
    assert tab.texts("#restarts, #hits") == [*notice, "0 of 0 blocks"]
    tab.visit(site.url())
    assert tab.texts("#restarts") == notice

    site.serve()
    tab.wait_for("#restarts", "The daemon restarted 2 times, last on ")
    tab.click("#dismiss")
    tab.wait_for_polls(2)
    assert tab.texts("#notices") == []
    tab.visit(site.url())
    assert tab.texts("#notices") == []


def test_a_takeover_has_a_notice_of_its_own_and_hides_no_restart(site, tab):
    serve_a_hit(site, tab)
    site.take_over()
    tab.wait_for("#restarts", "A new daemon took over on ")
    assert len(tab.texts("#restarts p")) == 1
    assert tab.texts("#hits") == ["8 of 8 blocks"]

    with tab.paused():
        site.serve()
        site.take_over()
    tab.wait_for("#restarts", "The daemon restarted on ")
    assert len(tab.texts("#restarts p")) == 2


def test_a_new_token_is_asked_for_once_and_the_prompt_stays_open(site, tab):
    serve_a_hit(site, tab)
    tab.hold_prompts()
    site.serve(site.token())
    tab.wait_for("#problem", "The daemon asks for its token.")
    tab.wait_for_polls(2)
    assert tab.prompts() == []

    tab.click("#sign-in")
    tab.answer_prompt(1, None)
    tab.wait_for_polls(2)
    assert len(tab.prompts()) == 1

    tab.click("#sign-in")
    tab.answer_prompt(2, "a wrong password")
    # This is longer than a poll may take.
    tab.wait_for_polls(5)
    assert "The daemon asks for its token." in tab.texts("#problem")[0]
    tab.answer_prompt(3, TOKEN)
    tab.wait_for("#restarts", "The daemon restarted on ")
    assert tab.texts("#problem") == []
    assert len(tab.prompts()) == 3


def test_on_a_phone_the_notices_stay_in_sight(site, tab):
    tab.resize(360, 640)
    serve_a_hit(site, tab)
    site.serve()
    tab.wait_for("#restarts", "The daemon restarted")
    site.daemon.kill()
    tab.wait_for("#problem", "The daemon is not answering.")
    assert tab.evaluate("scrollTo(0, document.body.scrollHeight), scrollY") > 640
    for notice in ["#problem", "#restarts"]:
        box = tab.box(notice)
        assert 0 <= box["top"] < box["bottom"] < 640 / 3
        found = f"document.elementFromPoint({box['x'] + 5}, {box['y'] + 5})"
        assert tab.evaluate(f"{found}.closest('{notice}') !== null")
