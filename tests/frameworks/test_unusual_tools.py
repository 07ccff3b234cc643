"""Directories of public tools whose habits no other tool in the corpus has."""

import pickle

import pytest

from support import saves
from support.runs import LAST, archives, contents, lose_volume, pt, st

pytestmark = pytest.mark.slow


def opaque(seed):
    return repr(seed).encode().ljust(4096, b"\0")


def under(directory, files):
    return {f"{directory}/{name}": data for name, data in files.items()}


def comes_back(run, *expected):
    """Both from the source as it is and after its loss, resume leaves these files."""
    for _ in range(2):
        run("resume")
        wanted = {path: data for files in expected for path, data in files.items()}
        assert {path: contents(run.source).get(path) for path in wanted} == wanted
        lose_volume(run)


def test_a_hidden_marker_is_awaited_as_in_torchtnt(run, write):
    def save(step):
        return under(f"epoch_0_step_{step}", {"0/module/w_0": opaque(step), ".snapshot_metadata": b"version: 1"})

    run.policy(keep=LAST, fast=LAST)
    write(save(100))
    last = write(save(200))
    run.sync()
    write(dict([next(iter(save(300).items()))]))
    assert "it lacks .snapshot_metadata" in run.sync()["warnings"][0]
    comes_back(run, last)


def test_a_state_in_files_of_one_stem_is_never_mixed_as_in_paddleocr(run, write):
    def state(stem, epoch):
        return {f"{stem}.{suffix}": pickle.dumps((suffix, epoch)) for suffix in ("pdopt", "pdparams")}

    run.policy(keep=LAST, fast=LAST)
    for epoch in (1, 2):
        last = write(state("latest", epoch) | state(f"iter_epoch_{epoch}", epoch))
        run.sync()
    write({"latest.pdopt": state("latest", 3)["latest.pdopt"]})
    assert "but not latest.pdparams" in run.sync()["warnings"][0]
    comes_back(run, last)


def test_torn_shards_beside_exports_replace_nothing_as_in_areal(run, write):
    run.policy(fast=LAST)
    for step in (10, 20):
        last = write({f"step{step}/model.safetensors": st(step)} | dict(saves.shards("recover_checkpoint", step)))
        run.sync()
    write(dict([next(pair for pair in saves.shards("recover_checkpoint", 30) if pair[0].endswith(".distcp"))]))
    run.sync()
    comes_back(run, last)


def test_a_cut_file_of_an_opaque_format_replaces_nothing_as_in_darknet(run, write):
    run.policy(fast=LAST)
    last = write({"yolov4_10000.weights": opaque(1), "yolov4_last.weights": opaque(2)})
    run.sync()
    write({"yolov4_last.weights": opaque(3)[:1536]})
    run.sync()
    comes_back(run, last)


@pytest.mark.parametrize("start", ["pretrained_model_1200000.pt", "pretrained_model_1250000.safetensors"])
def test_the_model_that_training_began_from_is_no_checkpoint_as_in_f5_tts(run, write, start):
    run.policy(fast=LAST)
    first = write({start: pt(0) if start.endswith(".pt") else st(0)})
    run.sync()
    write({"model_last.pt": pt(1, True, update=500)})
    run.sync()
    last = write({"model_1000.pt": pt(2, True, update=1000), "model_last.pt": pt(2, True, update=1000)})
    run.sync()
    assert archives(run, timeline=2) == []
    comes_back(run, first, last)


def test_models_without_suffixes_are_kept_as_in_spacy(run, write):
    def pipeline(name, seed):
        return under(name, {"config.cfg": b"[nlp]", "ner/model": opaque(seed), "vocab/vectors": opaque(0)})

    run.policy(fast=LAST)
    best = write(pipeline("model-best", 1) | pipeline("model-last", 1))
    run.sync()
    last = write(pipeline("model-last", 2))
    run.sync()
    comes_back(run, best, last)


def test_a_temporary_name_that_the_pointer_holds_is_kept_as_in_big_vision(run, write):
    def save(tag):
        arrays = {f"{name}/{file}": opaque(tag) for name in ("params~w", "opt~0~mu~w") for file in (".zarray", "0.0")}
        return under(f"checkpoint.bv-{tag}", arrays) | {"checkpoint.bv-LAST": tag.encode()}

    run.policy(fast=LAST)
    for tag in ("000020000", "000021000-tmp"):
        last = write(save(tag))
        run.sync()
    assert "checkpoint.bv-000020000" in archives(run, step=20000)
    comes_back(run, last)


def test_the_last_of_a_numbered_series_of_directories_is_kept_as_in_gaussian_splatting(run, write):
    run.policy(fast=LAST)
    for step in (7000, 15000, 30000):
        files = {f"point_cloud/iteration_{step}/point_cloud.ply": opaque(step), f"chkpnt{step}.pth": pt(step, True)}
        last = write(files)
        run.sync()
    comes_back(run, last)


def test_versions_of_a_name_with_a_fixed_number_are_pruned_as_in_rvc(run, write):
    run.policy(fast={"last": 2})
    for epoch in range(5):
        last = write({f"{net}_2333333.pth": pt((net, epoch), True, iteration=epoch) for net in "GD"})
        run.sync()
    assert len(archives(run)) == 2
    comes_back(run, last)


def test_numbered_copies_of_an_overwritten_file_do_not_hide_it_as_in_funasr(run, write):
    run.policy(fast=LAST)
    for step in (2000, 4000, 6000):
        last = write(dict.fromkeys((f"model.pt.ep0.{step}", "model.pt"), pt(step, True, step=step)))
        run.sync()
    assert archives(run, resumable=True, step=6000) == ["model.pt"] and "model.pt.ep0.2000" not in archives(run)
    comes_back(run, last)


def test_a_save_that_was_cut_long_ago_is_named_even_without_a_settle_time(run, write):
    run.policy(fast=LAST)
    write({"latest.pt": pt(1, True)})
    run.sync()
    write({"latest.pt": pt(2, True)[:500]})
    assert "latest.pt is not being archived" in run.sync()["warnings"][0]
