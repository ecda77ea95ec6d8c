import pytest

from tokenway import TokenwayError
from tokenway_worker.service.admission import Admission, QueueLimits


def holding(tenants, limits, tokens=10):
    """An admission with a waiting request for each letter, numbered from 0."""
    admission = Admission(limits, max_running=1)
    for request_id, tenant in enumerate(tenants):
        assert admission.find_room(tenant, tokens) == []
        admission.admit(request_id, tenant, tokens)
    return admission


def test_a_newcomer_displaces_the_newest_request_of_the_largest_tenant():
    admission = holding("aabab", QueueLimits(requests=4))
    assert admission.find_room("c", 10) == [3]
    for tenant in "ab":  # Taking one from "a" would only make "b" the larger.
        with pytest.raises(TokenwayError, match="queue is full"):
            admission.find_room(tenant, 10)


def test_a_long_prompt_displaces_from_whoever_is_then_the_largest():
    admission = holding("aaaabbb", QueueLimits(requests=99, tokens=70))
    assert admission.find_room("c", 30) == [3, 2, 6]
    with pytest.raises(TokenwayError, match="queue is full"):
        admission.find_room("c", 60)


def test_a_running_request_is_never_displaced():
    admission = holding("aaabb", QueueLimits(requests=4))
    for request_id in range(3):
        admission.stop_waiting(request_id)
    assert admission.find_room("c", 10) == [4]


def test_one_request_alone_may_exceed_the_token_limit():
    admission = holding("a", QueueLimits(tokens=5))
    admission.release(0)
    assert admission.waiting_tokens == 0
    assert admission.find_room("a", 1000) == []
