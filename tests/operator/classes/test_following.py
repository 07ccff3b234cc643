"""Which class a policy gets, and what becomes of it when classes and namespaces change."""

import pytest

from milepost.errors import Invalid
from milepost_operator.classes.controller import Classes
from milepost_operator.policy import awaits_class, effective_policy
from support.classes import DURABLE, FAST, ApiInMemory, class_document, namespace, policy

DEFAULT = {"milepost.dev/is-default-class": "true"}
LATER = {"after": "30d", "keep": {"last": 2}}
RULES = {"keep": {"last": 3, "everySteps": 1000}, "keepWeights": {"daily": 5}, "undo": "1d", "afterFinish": LATER}
TIER, ELSEWHERE = DURABLE | RULES, {"s3": {"bucket": "elsewhere"}}


class Operator(ApiInMemory):
    """The operator's part in keeping the status of the policy `run`."""

    def __init__(self, *objects):
        super().__init__(*objects)
        self.woken = []
        self.classes = Classes(self, lambda *key: self.woken.append(key))

    @property
    def stored(self):
        return self.objects["CheckpointPolicy", "run"]

    def follow(self, *changed):
        """Returns the status, once these objects have changed."""
        for found in changed:
            self.put(found)
        self.classes.changed()
        self.classes.changed("team")
        self.classes.follow(self.stored)
        return self.stored["status"]


def at_work(resource=None, **class_spec):
    operator = Operator(class_document(**{"tiers": [TIER]} | class_spec), resource or policy())
    operator.follow()["knownStores"] = ["durable.0123456789ab"]
    return operator, operator.follow()["effective"]


def test_the_default_is_the_namespaces_or_else_the_newest_that_allows_it():
    others = {"matchExpressions": [{"key": "gpu", "operator": "Exists"}]}
    classes = [class_document(name, DEFAULT) for name in ("old", "new")]
    classes += [class_document("newest", DEFAULT, namespaceSelector=others), class_document("plain")]
    for space, expected in [
        (namespace(), "new"),
        (namespace(labels={"gpu": ""}), "newest"),
        (namespace(annotations={"milepost.dev/default-class": "plain"}), "plain"),
    ]:
        assert Operator(*classes, policy(className=None), space).follow()["class"]["name"] == expected


def test_a_default_that_appears_later_changes_no_policy():
    operator = Operator(class_document("first", DEFAULT), policy(className=None))
    before = operator.follow()
    assert operator.follow(class_document("second", DEFAULT, tiers=[FAST])) == before

    plain = policy(className=None, tiers=[FAST])
    operator = Operator(class_document("first", DEFAULT, tiers=[DURABLE | {"required": True}]), plain)
    assert operator.follow() == {} and operator.reads == []
    assert effective_policy(operator.stored).document()["spec"] == plain["spec"]


@pytest.mark.parametrize(
    ("objects", "phrase"),
    [
        ([policy()], "standard does not exist"),
        ([policy(className=None), class_document()], "has no default CheckpointClass"),
        ([policy(), class_document(namespaceSelector={"matchLabels": {"a": "b"}})], "is not for the namespace team"),
        ([policy(), class_document(tiers=[DURABLE | {"ceiling": {"last": 2}}])], "standard is wrong: keep.last"),
    ],
)
def test_a_new_policy_gets_no_class_that_it_may_not_use(objects, phrase):
    operator = Operator(*objects)
    with pytest.raises(Invalid, match=phrase):
        operator.follow()
    assert awaits_class(operator.stored)


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        ({"tiers": [TIER | ELSEWHERE]}, "moves the tier durable"),
        ({"tiers": [TIER | {"name": "renamed"}]}, "drops the tier durable"),
        ({"source": {"keep": {"last": 9}}}, "keeps less in the source"),
        ({"tiers": [TIER | {"keep": {"last": 2, "everySteps": 1000}}]}, "keeps less in the tier durable"),
        ({"tiers": [TIER | {"keep": {"last": 3, "everySteps": 300}}]}, "keeps less"),
        ({"tiers": [TIER | {"keep": TIER["keep"] | {"abandoned": "9w"}}]}, "keeps less"),
        ({"tiers": [TIER | {"keepWeights": {"daily": 4}}]}, "keeps less"),
        ({"tiers": [TIER | {"undo": "1h"}]}, "keeps less"),
        ({"tiers": [TIER | {"afterFinish": LATER | {"after": "29d"}}]}, "keeps less"),
        ({"tiers": [TIER | {"afterFinish": {"keepWeights": {"last": 2}}}]}, "keeps less"),
    ],
)
def test_a_change_that_could_cost_checkpoints_waits_until_it_is_accepted(change, phrase):
    operator, before = at_work()
    version = effective_policy(operator.stored).version
    status = operator.follow(class_document(**{"tiers": [TIER]} | change))
    assert status["effective"] == before and phrase in status["class"]["warning"]
    assert effective_policy(operator.stored).version == version

    operator.stored["metadata"]["annotations"] = dict([status["class"]["warning"].split()[-1].split("=")])
    status = operator.follow()
    assert status["effective"] != before and "warning" not in status["class"]
    assert effective_policy(operator.stored).version != version
    accepted, status["knownStores"] = status["effective"], [f"{status['effective']['tiers'][0]['name']}.0123456789ab"]
    assert operator.follow(class_document(tiers=[FAST]))["effective"] == accepted


@pytest.mark.parametrize(
    "change",
    [
        {"tiers": [FAST, TIER], "worker": {"gpus": 0}},
        {"tiers": [TIER | {"keep": {"last": 4, "everySteps": 500, "daily": 1}}]},
        {"tiers": [TIER | {"s3": DURABLE["s3"] | {"secretName": "new"}}]},
        {"tiers": [TIER | {"afterFinish": LATER | {"after": "60d"}}]},
        {"tiers": [{"name": "durable", "s3": DURABLE["s3"], "undo": "1d"}]},
    ],
)
def test_any_other_change_is_taken_up_at_once(change):
    operator, before = at_work()
    status = operator.follow(class_document(**change))
    assert status["effective"] != before and "warning" not in status["class"]


@pytest.mark.parametrize(
    ("change", "is_a_loss"),
    [
        ({"keepCompact": {"last": 8}}, True),
        ({"keepCompact": {"last": 1}, "keepWeights": {"last": 9}}, True),
        ({"keep": {"last": 1}}, True),
        ({"compact": {"momentBits": 6}}, True),
        ({"compact": {"masterBits": 15}}, True),
        ({"compact": {"momentBits": 8}}, False),
        ({"keep": {"last": 9}, "keepCompact": {"last": 1}, "compact": {"momentBits": 3}}, False),
        ({"keepWeights": {"last": 1}}, False),
    ],
)
def test_a_lesser_form_or_fewer_bits_are_a_loss(change, is_a_loss):
    tier = DURABLE | {"keep": {"last": 2}, "keepCompact": {"last": 9}, "keepWeights": {"last": 5}}
    operator, _ = at_work(tiers=[tier])
    assert ("warning" in operator.follow(class_document(tiers=[tier | change]))["class"]) == is_a_loss


def test_abandoned_weights_that_fall_back_to_the_tiers_shorter_time_are_a_loss():
    tier = DURABLE | {"keep": {"last": 1, "abandoned": "1d"}}
    operator, _ = at_work(tiers=[tier | {"keepWeights": {"last": 5, "abandoned": "9d"}}])
    assert "warning" in operator.follow(class_document(tiers=[tier | {"keepWeights": {"last": 5}}]))["class"]


def test_a_mistyped_bucket_is_corrected_at_once_since_it_has_no_store():
    operator, _ = at_work(tiers=[FAST | {"path": "tpyo"}, TIER])
    assert operator.follow(class_document(tiers=[FAST, TIER]))["effective"]["tiers"][0]["path"] == "milepost/team/run"


def test_a_policy_goes_on_when_its_class_is_deleted_closed_to_it_or_too_tight():
    operator, before = at_work(policy(tiers=[{"name": "durable", "keep": {"last": 9}}]))
    del operator.objects["CheckpointClass", "standard"]
    for changed, phrase in [
        ([], "does not exist"),
        ([class_document(tiers=[TIER], namespaceSelector={"matchLabels": {"a": "b"}})], "is not for the namespace"),
        ([class_document(tiers=[DURABLE | {"ceiling": {"last": 5}}])], "does not fit the changed"),
    ]:
        status = operator.follow(*changed)
        assert status["effective"] == before and phrase in status["class"]["warning"]
    assert "warning" not in operator.follow(class_document(tiers=[TIER]))["class"]


def test_a_policy_that_fits_only_the_new_class_is_still_not_moved():
    operator, before = at_work()
    operator.stored["spec"]["tiers"] = [{"name": "fast"}, {"name": "durable"}]
    status = operator.follow(class_document(tiers=[FAST, TIER | ELSEWHERE]))
    assert status["effective"] == before and "moves the tier durable" in status["class"]["warning"]


def test_the_authors_own_edits_apply_at_once():
    operator, _ = at_work()
    operator.stored["spec"]["suspend"] = True  # With no operator, the copy serves.
    assert effective_policy(operator.stored).spec.suspend
    operator.stored["spec"]["className"] = "other"
    assert awaits_class(operator.stored)
    assert operator.follow(class_document("other", tiers=[FAST]))["effective"]["tiers"][0]["name"] == "fast"
    operator.stored["spec"] = {"tiers": [FAST]}
    assert operator.follow().keys() == {"knownStores"}


def test_classes_and_namespaces_are_read_once_and_a_change_wakes_their_policies():
    operator, _ = at_work()
    operator.reads.clear()
    operator.woken.clear()
    operator.classes.follow(operator.stored)
    operator.classes.changed("another")
    assert operator.reads == operator.woken == []
    operator.classes.changed("team")
    operator.classes.forget("team", "run")
    operator.classes.changed()
    assert operator.woken == [("team", "run")]


def test_authors_are_told_as_they_apply():
    api, before = ApiInMemory(class_document(tiers=[DURABLE | {"ceiling": {"last": 5}}])), class_document()
    assert "ceiling, which is 5" in api.refusal_of(policy(tiers=[{"name": "durable", "keep": {"last": 6}}]))
    assert "does nothing until" in api.review(policy(className="soon"))["warnings"][0]
    assert "does not exist" in api.refusal_of(policy(className="tpyo") | {"status": {"knownStores": ["durable.0"]}})
    assert api.review(class_document("same")) == {"uid": "1", "allowed": True, "warnings": []}
    inside = DURABLE | {"s3": {"bucket": "b", "prefix": "/c1//team"}}
    assert "one inside the other" in api.refusal_of(class_document("inside", tiers=[inside]))
    assert "remove the '..'" in api.refusal_of(
        class_document(tiers=[DURABLE | {"s3": {"bucket": "b", "prefix": "a/.."}}])
    )
    assert "ceiling" in api.refusal_of(class_document(tiers=[DURABLE | {"floor": {"last": 9}, "ceiling": {"last": 5}}]))
    what, how = api.review(class_document(tiers=[DURABLE | ELSEWHERE]), before)["warnings"]
    assert "moves the tier durable" in what and "milepost.dev/accept-class=" in how
