"""What a run's source and tiers should hold, for the state machine in state_machine.py."""

from functools import partial

from milepost.stores.directory import DirectoryStore
from support.world import exact, form_of, keys_of, soundest

TIERS = ("near", "far")


class RunModel:
    """The model is `line`, the saves that lead to the latest and still exist somewhere, and the pins.

    A place wants the last few of the line. Whatever leaves a place while Milepost runs is judged by that.
    "weights" is a place too: those in the far tier. Its line also has the saves of which nothing else is left.
    A tier holds a save whether that is whole or compact. "exact" is the place of those that the far tier has whole.
    Once the run has ended, each tier wants the latest alone, and only its weights if the run has any.
    """

    def look(self):
        away = DirectoryStore(self.root / "away")
        copies = {tier: self.world.copies(tier, away if tier == self.away else None) for tier in TIERS}
        places = {tier: soundest(copies[tier]) for tier in TIERS} | {"weights": soundest(copies["far"], True)}
        places["exact"] = soundest(exact(copies["far"]))
        raws = partial(self.world.raws, forms=["files"])
        as_saved = (
            {save for tier in TIERS for save, _ in exact(copies[tier])} | raws() | raws(".run.milepost/checking/*")
        )
        self.inexact = {*places["near"], *places["far"], *self.world.raws()} - as_saved
        return places | {"source": self.world.raws() | self.world.raws(".run.milepost/checking/*")}

    def note(self, places=None):
        self.places = places or self.look()
        self.weights_line = [save for save in self.ancestry if any(save in held for held in self.places.values())]
        self.line = [save for save in self.weights_line if self.is_whole(save, self.places)]
        self.ever_archived |= self.places["far"].keys()
        for unwanted in self.workers.values():
            unwanted |= self.unwanted()

    def comes_back(self, save):
        """A worker that planned while it was gone has no reason to spare it."""
        self.note()
        for unwanted in self.workers.values():
            unwanted |= {(place, save) for place in self.places}

    def judge(self, was_unwanted):
        """A worker acts on a plan, so what was unwanted at any time in its life may go. The latest never may."""
        was_inexact, after = self.inexact, self.look()
        for tier in (*TIERS, "weights"):
            assert all(copy.is_whole for copy in after[tier].values()), f"an archive in {tier} has lost its data"
        for place, held in self.places.items():
            for save in set(held) - set(after[place]):
                self.counts["(deletions judged)"] += 1
                if save in self.abandoned:
                    is_aside = place == "source" and save in self.world.raws(".run.milepost/aside/*/*")
                    assert is_aside or (place, save) in was_unwanted, f"the abandoned {save} has left {place}"
                    continue
                if place == "source" and save in self.world.touched & self.world.raws(".run.milepost/aside/*/*"):
                    continue  # A start has made room for another variant of it.
                assert (place, save) in was_unwanted, f"{save} has left {place}, which wants it"
                if place == "weights":
                    self.counts["(deletions of weights judged)"] += 1
                    continue
                is_safe = self.has_weights(save, after) or ("weights", save) in was_unwanted
                assert is_safe, f"{save} has left {place} before its weights were safe"
                for tier in (*TIERS, *["exact"] * (save not in was_inexact)):
                    is_safe = save in after[tier] and after[tier][save].is_verified
                    assert is_safe or (tier, save) in was_unwanted, f"{save} has left {place} before {tier} had it"
        for (tier, save), manifest in self.pins.items():
            # A deletion that was under way when the pin came may take the manifest, until the next garbage collection.
            store = self.root / ("away" if tier == self.away else tier)
            is_there = save in after[tier] or all((store / key).exists() for key in keys_of(manifest))
            assert is_there, f"the pinned {save} has left {tier}"
            is_rounded = form_of(manifest) == "files" and save in self.inexact
            assert not is_rounded or all((store / key).exists() for key in keys_of(manifest)), f"{save} is pinned"
        assert self.is_whole(self.line[-1], after), "the latest is lost"
        self.counts["(saves that became compact)"] += len(self.inexact - was_inexact)
        self.note(after)

    def is_whole(self, save, places):
        return any(save in places[place] for place in ("source", *TIERS))

    def has_weights(self, save, places):
        return any(save in places[place] and places[place][save].is_verified for place in ("weights", "far"))

    def wanted(self, place, has_ended=None):
        if place == "exact":
            return self.wanted("far", has_ended) & set(self.line[-self.world.keep["far"] :]) - self.inexact
        if place != "source" and (self.has_ended if has_ended is None else has_ended):
            return set(self.line[-1:] if (place == "weights") == ("weights" in self.world.keep) else ())
        if place == "weights":
            return set(self.weights_line[::-1][: self.world.keep.get(place, 0)])
        line = [save for save in self.line if place != "source" or save in self.places[place]]
        return set(line[-max(self.world.keep[place], self.world.keep.get("compact", 0) * (place == "far")) :])

    def unwanted(self):
        """After an end, a worker whose clock is behind still goes by the usual rules."""
        wanted = {place: self.wanted(place, False) & self.wanted(place, self.may_have_ended) for place in self.places}
        return {(place, save) for place in self.places for save in set(self.weights_line) - wanted[place]}

    def backups(self):
        """Saves that have left the source, and are recent enough for the manifests to remember."""
        return [save for save in self.ancestry[-20:] if save in self.ever_archived - self.places["source"]]

    def copy_in_far(self, manifest):
        id_, copies = manifest.checkpoint.id, (copy.manifest for _, copy in self.world.copies("far"))
        is_pinned = (self.root / f"far/pins/{id_}.json").exists()
        return next((copy for copy in copies if copy.checkpoint.id == id_ and is_pinned), None)

    def far_has_nears_records(self):
        def records(tier):
            kinds = "rollbacks", "annotations", "sources"
            return {path.name for kind in kinds for path in (self.root / tier).glob(f"{kind}/*")}

        return records("near") <= records("far") and all(map(self.copy_in_far, self.pins.values()))

    def pinnable(self):
        return [(tier, save) for tier in TIERS if tier != self.away for save in sorted(self.places[tier])]

    def deletable(self):
        """Copies that a user can delete and lose nothing by it: the source still has them, or the other tier."""
        pinned = {save for _, save in self.pins}
        in_both = (self.places["near"].keys() & self.places["far"].keys()) - pinned - self.world.touched - self.inexact
        return [] if self.away or self.may_have_ended else [(tier, save) for tier in TIERS for save in sorted(in_both)]

    def packs_in_both_tiers(self):
        """The (tier, key) of each shared pack that one of the run's archives needs, and that the other tier has too."""
        needed = {
            tier: {key for copy in self.places[tier].values() for key in keys_of(copy.manifest)} for tier in TIERS
        }
        names = [{key.rpartition("/")[2] for key in needed[tier] if key.startswith("shared/")} for tier in TIERS]
        in_both = names[0] & names[1]
        return [(tier, key) for tier in TIERS for key in sorted(needed[tier]) if key.rpartition("/")[2] in in_both]

    def rollbacks(self, directory):
        return {path.name for path in directory.glob("rollbacks/*")}

    def tiers_know_the_history(self):
        """Otherwise the loss of the source is rightly the loss of a rollback, or of the whole line."""
        stored = set().union(*(self.rollbacks(self.root / tier) for tier in (*TIERS, "away")))
        has_its_pins = all(save in self.places[tier] for tier, save in self.pins)
        stored_whole = [save for save in self.line if any(save in self.places[tier] for tier in TIERS)]
        # Weights that are ahead of where training resumes are abandoned only once it saves again.
        is_archived = stored_whole and not any(
            save in self.places["weights"] for save in self.weights_line if save.step > stored_whole[-1].step
        )
        return is_archived and has_its_pins and self.rollbacks(self.world.workspace) <= stored
