"""The rules of a real capture, checked against a stand-in for `torch.cuda`."""

import gc
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from tokenway_worker.native.backends.cuda.cards.gpu import Gpu
from tokenway_worker.native.backends.cuda.cards.interface import Launching


@pytest.fixture
def cuda(monkeypatch):
    cuda = mock.MagicMock(spec=torch.cuda)
    cuda.get_device_properties.return_value = SimpleNamespace(
        name="H100", major=9, minor=0, multi_processor_count=132, L2_cache_size=2**25
    )
    cuda.CUDAGraph.return_value = mock.create_autospec(torch.cuda.CUDAGraph, instance=True)
    cuda.stream.return_value.__exit__.return_value = False
    monkeypatch.setattr(torch, "cuda", cuda)
    return cuda


def test_work_runs_once_before_its_capture_which_is_on_a_side_stream_without_collections(cuda):
    graph = cuda.CUDAGraph.return_value
    seen = []

    def work():
        seen.append((graph.capture_begin.called, cuda.stream.called, gc.isenabled()))

    assert Gpu().capture([work]) == [graph.replay]
    assert seen == [(False, False, True), (True, True, False)]
    assert graph.capture_end.called
    assert gc.isenabled()


def test_a_capture_is_ended_when_its_work_fails(cuda):
    work = mock.Mock(side_effect=[None, RuntimeError("during the capture")])
    with pytest.raises(RuntimeError, match="during the capture"):
        Gpu().capture([work])
    assert cuda.CUDAGraph.return_value.capture_end.called
    assert cuda.stream.return_value.__exit__.called
    assert gc.isenabled()


@pytest.mark.parametrize("graphs", [False, True])
def test_a_timing_takes_the_best_run_and_captures_only_if_steps_do(cuda, graphs):
    cuda.Event.elapsed_time.side_effect = [5.0, 2.0, 3.0, 4.0, 9.0]
    card = Gpu()
    card.launching = Launching(graphs, chained=False)
    assert card.seconds(mock.Mock()) == 0.002
    assert cuda.CUDAGraph.called == graphs
