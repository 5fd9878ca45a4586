"""The HTTP listener, as a browser and a scraper in another network namespace find it."""

import http.client
from urllib.parse import urlsplit

import pytest

from tests import network
from tests.deploy.browser import open_tab
from tests.deploy.observed import TOKEN, Site

OPEN = ["healthz", "readyz"]
GUARDED = ["", "page.js", "status.json", "status.json?no-prompt", "metrics"]


@pytest.fixture
def hosts():
    with network.two_hosts() as hosts, hosts[0].entered():
        yield hosts


@pytest.fixture
def site(hosts, socket, tmp_path):
    with Site(socket, tmp_path, address=hosts[0].address) as site:
        yield site


@pytest.fixture
def tab(hosts, tmp_path, stack):
    with hosts[1].entered():
        return stack.enter_context(open_tab(tmp_path, hosts[0].address))


def statuses(host, site, routes, **headers):
    def status(route):
        connection = http.client.HTTPConnection(urlsplit(site.url()).netloc, timeout=30)
        try:
            connection.request("GET", f"/{route}", headers=headers)
            return connection.getresponse().status
        finally:
            connection.close()

    with host.entered():
        return {status(route) for route in routes}


def test_without_a_token_it_gets_only_health(hosts, site):
    here, elsewhere = hosts
    site.serve()
    assert statuses(here, site, OPEN + GUARDED) == {200}
    assert statuses(elsewhere, site, OPEN) == {200}
    for headers in [{}, {"Host": "localhost"}, {"Authorization": f"Bearer {TOKEN}"}]:
        assert statuses(elsewhere, site, GUARDED, **headers) == {403}


def test_with_a_token_it_needs_that_token(hosts, site):
    site.serve(site.token())
    for host in hosts:
        assert statuses(host, site, OPEN) == {200}
        assert statuses(host, site, GUARDED) == {401}
        assert statuses(host, site, GUARDED, Authorization=f"Bearer {TOKEN}s") == {401}
        assert statuses(host, site, GUARDED, Authorization=f"Bearer {TOKEN}") == {200}


def test_a_browser_signs_in_and_is_told_when_the_token_is_gone(site, tab):
    site.serve()
    tab.call("Page.navigate", url=site.url())
    tab.wait_for("body", "other hosts need a token")

    site.serve(site.token())
    tab.hold_prompts()
    tab.evaluate("location.reload()")
    tab.answer_prompt(1, TOKEN)
    tab.wait_for("#tiers", "DRAM")
    tab.wait_for_polls(2)
    assert tab.texts("#notices") == []
    assert len(tab.prompts()) == 1

    site.serve()
    tab.wait_for("#problem", "The daemon refuses this browser. Start it with --http-token-file.")
