"""What a manifest stores, and how a record is changed."""

import pytest

from milepost.format.checkpoint import Checkpoint, Fork, Outline
from milepost.format.manifest import Part, new_manifest, read_manifest
from milepost.format.records import unseal

REQUIRED = {
    "id": "1" * 16,
    "name": "step-1",
    "step": None,
    "savedAt": 0,
    "originalBytes": 0,
    "fingerprints": [],
    "witness": "",
    "sample": "",
}
BARE = Checkpoint.model_validate(REQUIRED)
PART = Part(key="0" * 16, algorithm="zstd", packs=1, pack_bytes=1, index_bytes=1, index_sha256="")


def stored(checkpoint):
    data = new_manifest(checkpoint, [PART], "cpu").sealed()
    assert read_manifest(data, "it").checkpoint == checkpoint
    return unseal(data, "it")["checkpoint"]


def test_a_manifest_leaves_out_defaults_but_no_field_that_the_first_release_requires():
    assert stored(BARE) == REQUIRED
    changed = BARE.replace(forks=[Fork(step=0, at=0)], outline=Outline(), began_at=0)
    assert stored(changed) == REQUIRED | {"forks": [{"step": 0, "at": 0}], "outline": {}, "beganAt": 0}


def test_a_copy_keeps_the_fields_of_earlier_and_later_releases():
    fields = REQUIRED | {"seen": [[1, 2.0, "sample"]], "fromALaterRelease": None}
    assert stored(Checkpoint.model_validate(fields).replace(step=1)) == fields | {"step": 1}


def test_weights_keep_their_place_in_history_and_nothing_that_only_a_resume_reads():
    for_resume = {"best": "a", "alsoBest": ["b"], "deleted": ["2" * 16]}
    kept = {"forks": [{"step": 1, "at": 1}], "follows": 1, "observed": [[1, 1, "", 1, []]], "metrics": {"loss": 1}}
    kept |= {"pointers": {"latest": "link"}}  # Release 0.1.0 reads these from the newest archive of any kind.
    weights = Checkpoint.model_validate(REQUIRED | for_resume | kept).as_weights()
    assert stored(weights) == REQUIRED | kept | {"id": weights.id, "weightsOf": BARE.id}


@pytest.mark.parametrize("name", ["saved_on", "savedAt", "timeline"])
def test_replace_refuses_a_name_that_is_no_field(name):
    with pytest.raises(TypeError, match=f"Checkpoint has no field {name}"):
        BARE.replace(step=2, **{name: 1})
