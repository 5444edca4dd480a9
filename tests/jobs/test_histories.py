"""Random histories of an archive, with the guarantees of job state checked after each run.

The model knows each input's pixels, and reads the results with Pillow. It never reads the ledger.
"""

import csv
import errno
import hashlib
import itertools
import os
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import kmeans_dask as kd
from kmeans_dask.io import readers

STEMS = [directory + name for directory in ("", "box/", "box/old/") for name in "abc"]
STEP_COUNT = 24
TIMESTAMP = 1_000_000_000
REPORT_NAMES = ("report.html", "manifest.csv")


class ArchiveModel:
    """An input tree and its output. All inputs have the same size and modification time."""

    def __init__(self, directory, seed, monkeypatch):
        self.directory, self.monkeypatch = directory, monkeypatch
        self.random = random.Random(seed)
        self.root, self.output = directory / "in", directory / "out"
        self.root_numbers = itertools.count()
        self.settings = {"n_clusters": 4, "format": "png", "per_image": seed % 2 == 0}
        self.has_new_settings = False
        self.pixels = {}
        """The pixels of each input by stem, or None if it is corrupt."""
        for stem in self.random.sample(STEMS, 4):
            self.write_input(stem)
        (self.root / "notes.txt").write_text("not an image")
        self.run_job()

    # The oracle

    def get_path(self, stem):
        return self.root / f"{stem}.bmp"

    def list_valid_stems(self):
        return sorted(stem for stem, pixels in self.pixels.items() if pixels is not None)

    def read_results(self):
        """Return the content of each visible file in the output, except the report."""
        names = (path.relative_to(self.output) for path in self.output.rglob("*.*"))
        return {
            self.output / name: (self.output / name).read_bytes()
            for name in names
            if not any(part.startswith(".") for part in name.parts)
            and name.name not in REPORT_NAMES
        }

    def get_stem(self, result):
        return Path(result).relative_to(self.output).with_suffix("").as_posix()

    def is_result_correct(self, path, palette):
        pixels = self.pixels[self.get_stem(path)].astype(int)
        with Image.open(path) as image:
            actual = np.asarray(image.convert("RGB"), int)
        if self.settings["per_image"]:
            # The four colours are two pairs of adjacent even values, around a value of 4n + 1.
            expected = pixels if self.settings["n_clusters"] == 4 else pixels // 4 * 4 + 1
            return np.array_equal(actual, expected)
        colors = palette.colors.astype(int)
        assert len(colors) == self.settings["n_clusters"]
        nearest = np.linalg.norm(pixels[..., None, :] - colors, axis=-1).min(axis=-1)
        is_in_palette = (actual[..., None, :] == colors).all(axis=-1).any(axis=-1)
        is_nearest = np.linalg.norm(actual - pixels, axis=-1) <= nearest + 2  # Centres are rounded.
        return (is_in_palette & is_nearest).all()

    # Runs

    def call_quantize(self, stems=None, **options):
        inputs = self.root if stems is None else [self.get_path(stem) for stem in stems]
        if self.has_new_settings:
            options |= {"overwrite": True, "prune": True}
        return kd.quantize(inputs, self.output, report=True, workers=1, **self.settings, **options)

    def run_job(self, stems=None, *, prune=False):
        """Run the job to completion on `stems` or on the whole tree, and check the guarantees."""
        prune, before = prune or self.has_new_settings, self.read_results()
        summary = self.call_quantize(stems, prune=prune)
        self.has_new_settings = False
        results, run_stems = self.read_results(), set(stems or self.pixels)
        done_stems = run_stems.intersection(self.list_valid_stems())
        assert set(summary.failures) == {str(self.get_path(s)) for s in run_stems - done_stems}

        # Identity and freshness: each valid input has exactly one result, which is current.
        expected_paths = {self.output / f"{s}.{self.settings['format']}" for s in done_stems}
        assert {path for path in results if self.get_stem(path) in done_stems} == expected_paths
        assert [p for p in expected_paths if not self.is_result_correct(p, summary.palette)] == []

        # Nothing is lost: no other result changes, except for the orphans that `prune` removes.
        others = {p: data for p, data in before.items() if self.get_stem(p) not in done_stems}
        pruned = {p for p in others if prune and self.get_stem(p) not in self.pixels}
        assert {p: results[p] for p in results.keys() - expected_paths} == {
            path: others[path] for path in others.keys() - pruned
        }
        assert set(map(Path, summary.pruned)) == pruned
        self.check_account(summary, results, run_stems, is_complete=stems is None)
        return summary

    def check_account(self, summary, results, run_stems, *, is_complete):
        with open(self.output / "manifest.csv", encoding="utf-8-sig") as file:
            rows = [row for row in csv.DictReader(file) if row["output"]]
        assert sorted((row["output"], row["sha256"]) for row in rows) == sorted(
            (str(path), hashlib.sha256(data).hexdigest()) for path, data in results.items()
        )
        orphans = sorted(str(p) for p in results if self.get_stem(p) not in self.pixels)
        failing_stems = run_stems - set(self.list_valid_stems())
        stale = sorted(str(path) for path in results if self.get_stem(path) in failing_stems)
        assert summary.orphaned == orphans
        assert set(stale) <= set(summary.stale)
        for status, expected in ("orphaned", orphans), ("stale", summary.stale):
            assert sorted(r["output"] for r in rows if r["output_status"] == status) == expected
        report = (self.output / "report.html").read_text()
        assert [path for path in orphans + stale if path not in report] == []

        verification = kd.verify(self.output, workers=1)
        assert (verification.changed, verification.orphaned) == ([], orphans)
        assert not {*map(Path, verification.missing)} & results.keys()
        if is_complete:
            assert verification.stale == summary.stale == stale
            assert list(summary.ignored) == [str(self.root / "notes.txt")]
            assert "notes.txt" in report
        for path in results:
            if self.get_stem(path) in self.pixels and str(path) not in verification.stale:
                assert self.is_result_correct(path, summary.palette)

    def run_and_kill(self, *, cut_power=False):
        """Leave the output as it was just before or after one of the run's renames."""
        before, snapshot = self.read_results(), self.directory / "snapshot"
        event_numbers, kill_at = itertools.count(), self.random.randrange(12)
        real_replace = os.replace

        def take_snapshot(published=None):
            if next(event_numbers) == kill_at:
                # The lock of a killed run names a dead process, and this process is alive.
                shutil.copytree(self.output, snapshot, ignore=shutil.ignore_patterns("runs"))
                if cut_power and published and published.suffix in (".png", ".tif"):
                    unwritten = bytes(published.stat().st_size)
                    (snapshot / published.relative_to(self.output)).write_bytes(unwritten)

        def replace_file(source, destination):
            if "runs" in Path(destination).parts:
                return real_replace(source, destination)
            take_snapshot()
            real_replace(source, destination)
            return take_snapshot(Path(destination))

        with self.monkeypatch.context() as patch:
            patch.setattr(os, "replace", replace_file)
            self.call_quantize()
        if snapshot.exists():
            shutil.rmtree(self.output)
            snapshot.rename(self.output)
        kept_stems = set(map(self.get_stem, before))
        if self.has_new_settings:
            kept_stems &= self.pixels.keys()
        assert kept_stems <= set(map(self.get_stem, self.read_results()))

    # Changes to the inputs. At least one input stays valid.

    def write_input(self, stem):
        rng = np.random.default_rng(self.random.getrandbits(32))
        dark, bright = 4 * rng.integers(0, 16, 3), 4 * rng.integers(48, 63, 3)
        colors = np.array([dark, dark + 2, bright, bright + 2], np.uint8)
        self.pixels[stem] = colors[rng.permutation(np.arange(64) % 4).reshape(8, 8)]
        self.get_path(stem).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(self.pixels[stem]).save(self.get_path(stem))
        os.utime(self.get_path(stem), (TIMESTAMP, TIMESTAMP))

    def choose_spare_stem(self):
        """Return a stem other than that of the first valid input."""
        return self.random.choice([s for s in STEMS if s != self.list_valid_stems()[0]])

    def add_or_change_input(self):
        self.write_input(self.random.choice(STEMS))

    def corrupt_input(self):
        if (stem := self.choose_spare_stem()) in self.pixels:
            self.get_path(stem).write_bytes(b"?" * self.get_path(stem).stat().st_size)
            os.utime(self.get_path(stem), (TIMESTAMP, TIMESTAMP))
            self.pixels[stem] = None

    def delete_input(self):
        if (stem := self.choose_spare_stem()) in self.pixels:
            self.get_path(stem).unlink()
            del self.pixels[stem]

    def swap_inputs(self):
        first, second = self.random.choices(sorted(self.pixels), k=2)
        if first != second:
            temporary = self.get_path(first).rename(self.directory / "swap")
            self.get_path(second).rename(self.get_path(first))
            temporary.rename(self.get_path(second))
            self.pixels[first], self.pixels[second] = self.pixels[second], self.pixels[first]

    def move_or_copy_input(self):
        source, target = self.random.choice(self.list_valid_stems()), self.random.choice(STEMS)
        if source != target:
            self.get_path(target).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(self.get_path(source), self.get_path(target))
            self.pixels[target] = self.pixels[source]
            if self.random.random() < 0.5:
                self.get_path(source).unlink()
                del self.pixels[source]

    # Steps that include runs

    def run_all(self):
        self.run_job(prune=self.random.random() < 0.3)

    def run_subset(self):
        stems = {self.random.choice(self.list_valid_stems()), self.random.choice([*self.pixels])}
        self.run_job(None if self.has_new_settings else sorted(stems))

    def change_settings(self):
        self.run_job()
        name, values = self.random.choice([("n_clusters", {2, 4}), ("format", {"png", "tif"})])
        (self.settings[name],) = values - {self.settings[name]}
        before = self.read_results()
        with pytest.raises(kd.OutputError, match="other settings"):
            self.call_quantize()
        assert self.read_results() == before
        self.has_new_settings = True

    def cut_power(self):
        self.run_and_kill(cut_power=True)
        self.run_job()

    def relocate_root(self):
        is_copy = self.random.random() < 0.5
        # A copy never takes over the orphans of the original, so they would block their names.
        self.run_job(prune=is_copy)
        new_root = self.directory / f"root{next(self.root_numbers)}"
        (shutil.copytree if is_copy else os.rename)(self.root, new_root)
        self.root = new_root
        assert self.run_job().done == 0

    def run_on_foreign_root(self):
        self.run_job()
        before, foreign_root = self.read_results(), self.directory / "foreign"
        for stem in self.pixels:
            (foreign_root / stem).parent.mkdir(parents=True, exist_ok=True)
            Image.new("RGB", (8, 8)).save(foreign_root / f"{stem}.bmp")
        with pytest.raises(kd.OutputError):
            kd.quantize(foreign_root, self.output, **self.settings)
        assert self.read_results() == before

    def damage_result(self):
        self.run_job()
        stem = self.random.choice(self.list_valid_stems())
        path = self.output / f"{stem}.{self.settings['format']}"
        if is_deleted := self.random.random() < 0.5:
            path.unlink()
        else:
            content = path.read_bytes()
            path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
        verification = kd.verify(self.output)
        assert str(path) in (verification.missing if is_deleted else verification.changed)
        assert self.run_job().done >= 1

    def run_with_transient_fault(self):
        self.change_settings()
        faulty_path = self.get_path(self.choose_spare_stem())
        real_open = readers._open_by_content

        def open_or_fail(location, options):
            if location == str(faulty_path):
                raise OSError(errno.EIO, "Input/output error")
            return real_open(location, options)

        with self.monkeypatch.context() as patch:
            patch.setattr(readers, "_open_by_content", open_or_fail)
            self.call_quantize()
        self.has_new_settings = False
        summary = self.run_job()
        if not self.settings["per_image"]:
            images = [self.pixels[stem] for stem in self.list_valid_stems()]
            expected = kd.fit(images, self.settings["n_clusters"])
            np.testing.assert_array_equal(summary.palette.colors, expected.colors)


STEP_WEIGHTS = {
    ArchiveModel.add_or_change_input: 4,
    ArchiveModel.corrupt_input: 2,
    ArchiveModel.delete_input: 4,
    ArchiveModel.swap_inputs: 2,
    ArchiveModel.move_or_copy_input: 3,
    ArchiveModel.run_all: 3,
    ArchiveModel.run_subset: 4,
    ArchiveModel.run_and_kill: 4,
    ArchiveModel.change_settings: 2,
    ArchiveModel.cut_power: 1,
    ArchiveModel.relocate_root: 1,
    ArchiveModel.run_on_foreign_root: 0.5,
    ArchiveModel.damage_result: 1,
    ArchiveModel.run_with_transient_fault: 1,
}


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 12))]
)
def test_guarantees_hold_after_each_run(tmp_path, monkeypatch, seed):
    model = ArchiveModel(tmp_path, seed, monkeypatch)
    for step in model.random.choices([*STEP_WEIGHTS], STEP_WEIGHTS.values(), k=STEP_COUNT):
        print(step.__name__)  # pytest shows the history of a failure.
        step(model)
    model.run_job(prune=True)
    assert model.run_job().done == 0
