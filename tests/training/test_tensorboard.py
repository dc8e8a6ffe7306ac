"""What TensorBoard's own HParams plug-in reads from a results folder."""

import shutil

import pytest
from tensorboard.backend.event_processing.data_provider import MultiplexerDataProvider
from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer
from tensorboard.context import RequestContext
from tensorboard.plugins.base_plugin import TBContext
from tensorboard.plugins.hparams import api_pb2, backend_context, list_session_groups

from bench import api
from tests.support import finished, tiny_plan


def hparams_table(results):
    """Return each line of the HParams tab by its row, as its settings and its scores."""
    events = EventMultiplexer().AddRunsFromDirectory(str(results))
    events.Reload()
    context = backend_context.Context(TBContext(data_provider=MultiplexerDataProvider(events, str(results))))
    request = api_pb2.ListSessionGroupsRequest(slice_size=100, allowed_statuses=api_pb2.Status.values())
    table = {}
    for group in list_session_groups.Handler(RequestContext(), context, "", request).run().session_groups:
        settings = {key: getattr(value, value.WhichOneof("kind")) for key, value in group.hparams.items()}
        scores = {each.name.tag: each.value for each in group.metric_values if each.name.tag.startswith("score/")}
        assert settings["row"] not in table
        table[settings["row"]] = settings, scores
    return table


def assert_scores(results, columns):
    table = hparams_table(results)
    for _, run in api.runs(results).iterrows():
        _, scores = table[run.row]
        assert {column: scores[f"score/{column}"] for column in columns} == pytest.approx(run[columns].to_dict())


def test_each_run_has_its_own_settings_and_its_scores_whenever_they_arrive(tmp_path):
    grid = "no-at@train.lr=0.02,trades@beta=3"
    finished(tiny_plan(tmp_path, grid, stop_after=1))
    (plain, no_scores), (trades, _) = (hparams_table(tmp_path)[row] for row in grid.split(","))
    assert (plain["train.lr"], plain["train.flip"], plain["model.name"], no_scores) == (0.02, False, "digits-cnn", {})
    assert (trades["methods.trades.beta"], trades["threat.eps"], trades["seed"]) == (3, 0.2, 0)

    runs = finished(tiny_plan(tmp_path, grid))
    assert_scores(tmp_path, ["sa", "pgd10"])
    finished(tiny_plan(tmp_path, grid, "eval.attacks=cw5", "eval.checkpoint=last"))
    assert_scores(tmp_path, ["sa", "pgd10", "sa_last", "cw5_last"])

    shutil.rmtree(runs[0].tensorboard_folder)  # as if it had trained without TensorBoard
    finished(tiny_plan(tmp_path, grid, "eval.attacks=pgd10,cw5", "eval.size=23"))
    assert_scores(tmp_path, ["sa", "pgd10", "cw5", "cw5_last"])
    (board,) = (board for name, board in api.leaderboards(tmp_path).items() if not name.endswith("last"))
    worst = {row: scores["score/worst"] for row, (_, scores) in hparams_table(tmp_path).items()}
    assert worst == pytest.approx(board.worst.to_dict(), abs=1e-3)
