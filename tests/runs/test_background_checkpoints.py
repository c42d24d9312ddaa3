"""What happens to one process's run while its first checkpoint is still being written."""

import os
import signal
import threading
from pathlib import Path

import pytest

import burnish
from burnish.models.files.writer import TensorWriter
from burnish.storage import RunDir
from burnish.storage.checkpoints import read_state
from burnish.utils.background import run_in_background

SETTINGS = ["precision=bf16", "train.steps=3", "train.save_every=100", "train.keep_steps=[1]"]


@pytest.fixture
def released(monkeypatch):
    event, sync = threading.Event(), TensorWriter.sync
    monkeypatch.setattr(TensorWriter, "sync", lambda writer: event.wait(60) and sync(writer))
    yield event
    event.set()


def in_the_second_step(*actions):
    def on_step(event):
        if event.step == 2:
            assert os.listdir("run/checkpoints") == [".unfinished-step-1"]
            for action in actions:
                action()

    return [on_step]


def files_of(run):
    return read_state(Path(run, "checkpoints/step-1"))["files"]


@pytest.mark.parametrize("room", [0, 100_000, 10**9], ids=["none", "some", "all"])
def test_it_holds_its_own_steps_values_with_any_room(offline, released, monkeypatch, room):
    monkeypatch.setattr("burnish.trainer.checkpoint._staging_room", lambda *_: room)
    settings = [*SETTINGS, "train.keep_checkpoints=all"]
    burnish.train(offline(), settings, callbacks=in_the_second_step(released.set))
    burnish.train(offline(), [*settings, "train.steps=1", "output=short"])
    assert files_of("run") == files_of("short")


def test_a_cpu_copies_nothing_and_still_goes_on(offline, released, monkeypatch):
    staged, flush = [], TensorWriter.flush
    monkeypatch.setattr(TensorWriter, "flush", lambda w: staged.extend(w._staged) or flush(w))
    burnish.train(offline(), [*SETTINGS, "device=cpu"], callbacks=in_the_second_step(released.set))
    assert files_of("run") and not staged


def test_a_stop_signal_waits_for_it(offline, released):
    later = threading.Timer(0.2, released.set)
    actions = in_the_second_step(lambda: signal.raise_signal(signal.SIGTERM), later.start)
    with pytest.raises(burnish.Interrupted):
        burnish.train(offline(), SETTINGS, callbacks=actions)
    assert sorted(os.listdir("run/checkpoints")) == ["step-1", "step-2"]


def test_a_second_ctrl_c_neither_waits_for_it_nor_commits_it_later(offline, released):
    actions = in_the_second_step(*[lambda: signal.raise_signal(signal.SIGINT)] * 2)
    with pytest.raises(KeyboardInterrupt):
        burnish.train(offline(), SETTINGS, callbacks=actions)
    released.set()
    run_in_background(lambda: None).result()
    assert os.listdir("run/checkpoints") == [".unfinished-step-1"]


def test_the_folder_may_move_and_the_working_directory_change(offline, released, tmp_path):
    def leave():
        os.rename("run", "moved")
        os.chdir("moved")

    burnish.train(offline(), SETTINGS, callbacks=in_the_second_step(leave, released.set))
    assert files_of(tmp_path / "moved") and not (tmp_path / "run").exists()


def test_it_outlasts_a_move_during_another_write(tmp_path):
    def write_after_a_move(partial):
        if not (tmp_path / "moved").exists():
            os.rename(tmp_path / "run", tmp_path / "moved")

    with RunDir.locked(str(tmp_path / "run")) as folder:
        folder.begin({"recipe": {}}, 0)
        folder.begin_checkpoint(1, lambda draft: (draft / "weights").write_text("values"))
        folder.save_folder("evaluations/step-2", write_after_a_move)
        folder.commit_checkpoint(1, {}, {})
    assert [*files_of(tmp_path / "moved")] == ["weights"]


def test_one_whose_file_is_deleted_does_not_replace_the_one_before(offline, released):
    def delete_the_weights(event):
        if event.step == 3:
            Path("run/checkpoints/.unfinished-step-2/model.safetensors").unlink()
            released.set()

    settings = ["train.save_every=2", "train.keep_checkpoints=1"]
    released.set()
    burnish.train(offline(), [*settings, "train.steps=1"])
    released.clear()
    with pytest.raises(burnish.TrainingError, match=r"Could not write .*step-2: No such file"):
        burnish.train(offline(), [*settings, "train.steps=3"], callbacks=[delete_the_weights])
    assert os.listdir("run/checkpoints") == ["step-1"] and files_of("run")


def test_a_failed_write_ends_the_run_at_the_next_step(offline, released, monkeypatch):
    def fail():
        monkeypatch.setattr(TensorWriter, "flush", lambda _: 1 / 0)
        released.set()
        run_in_background(lambda: None).result()

    with pytest.raises(burnish.TrainingError, match=r"Could not write .*step-1: ZeroDivisionError"):
        burnish.train(offline(), SETTINGS, callbacks=in_the_second_step(fail))
    assert not os.listdir("run/checkpoints") and not Path("run/model").exists()
