"""The registry of patches."""

import inspect
import re
from types import ModuleType

import pytest
from fairseq import checkpoint_utils, metrics
from fairseq.trainer import Trainer

from fairseq_moe.compat.patching import REGISTRY, Around, Registry, around
from fairseq_moe.plugin import patches
from tests.support.commands import MOE, ROOT, STOCK, TRAINING, run, train
from tests.support.models import batch, build, config


def targets():
    return [
        (owner, patch.name)
        for patch in REGISTRY.patches
        for owner in ([patch.owner] if isinstance(patch, Around) else patch.owners)
    ]


def module_of(**declared):
    module = ModuleType("patches")
    vars(module).update(declared)
    return module


def test_later_patches_are_outside_and_each_applies_once():
    owner, registry = module_of(greet=lambda name, mark="!": name + mark), Registry()
    first = module_of(a=around(owner, "greet")(lambda call, name, *rest: call(f"a({name})", *rest)))
    second = module_of(b=around(owner, "greet")(lambda call, name, mark: call(f"b({name})", mark)))
    original = owner.greet
    registry.apply(first, second)
    registry.apply(second, first)
    assert owner.greet(mark="?", name="x") == "a(b(x))?" and owner.greet.__wrapped__ is original


@pytest.mark.parametrize("wrapper", [lambda call, other, *rest: 0, lambda call, name: 0])
def test_a_patch_that_does_not_fit_the_signature_is_refused(wrapper):
    owner = module_of(greet=lambda name, mark="!": name)
    with pytest.raises(TypeError, match=r"\(name, mark\), which .* does not expect"):
        Registry().apply(module_of(patch=around(owner, "greet")(wrapper)))


def test_undoing_leaves_nothing_of_ours_and_patching_keeps_each_signature():
    def current():
        return [inspect.getattr_static(owner, name, None) for owner, name in targets()]

    with REGISTRY.undone():
        originals = current()
    assert not any(
        getattr(value, "__module__", "").startswith("fairseq_moe") for value in originals
    )
    for patch in (patch for patch in REGISTRY.patches if isinstance(patch, Around)):
        original = originals[targets().index((patch.owner, patch.name))]
        patched = inspect.getattr_static(patch.owner, patch.name)
        assert type(patched) is type(original) or not isinstance(
            original, classmethod | staticmethod
        )
        assert getattr(patched, "__func__", patched).__wrapped__ is getattr(
            original, "__func__", original
        )


@pytest.mark.parametrize("model", [MOE, STOCK], ids=["moe", "stock"])
def test_every_call_that_stock_accepts_works(model, tmp_path):
    flags = f"--optimizer adam --fp16 --fp16-init-scale 1 --store-ema --ema-fp32 --save-dir {tmp_path} --no-save"
    built, cfg = build(flags, model), config(flags, model)
    trainer = Trainer(cfg=cfg, task=built.task, model=built.model, criterion=built.criterion)
    with metrics.aggregate(new_root=True):
        assert trainer.train_step(samples=[batch()], raise_oom=False)["loss"]
        assert trainer.valid_step(sample=batch())["loss"]
    checkpoint_utils.save_checkpoint(cfg.checkpoint, trainer, epoch_itr=None, val_loss=None)
    optimizer = trainer.optimizer
    optimizer.load_state_dict(state_dict=optimizer.state_dict(), optimizer_overrides={"lr": 0.125})
    assert optimizer.get_lr() == 0.125
    trainer.ema.restore(trainer.model.state_dict(), True)


def test_another_architecture_trains_as_it_does_without_the_plugin(data, tmp_path):
    flags = "--train-subset valid --max-tokens 4000 --max-update 5 --no-save --disable-validation"
    without = run("train", f"{data} {STOCK} {TRAINING} {flags} --dropout 0")
    assert train(data, tmp_path, f"{flags} --dropout 0", STOCK).series() == without.series() != []


def test_the_list_and_the_manual_name_every_patch():
    package = ROOT / "fairseq_moe"
    declaring = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts)
        for path in package.rglob("*.py")
        if re.search(r"(@|= )(around|Substitute)\(", path.read_text())
    }
    assert declaring == {module.__name__ for module in patches.MODULES}
    rows = re.findall(r"^\| `([\w/]+)\.py` \|(.*?)\|", (ROOT / "docs/repairs.md").read_text(), re.M)
    listed = {
        (file, name.rpartition(".")[2])
        for file, cell in rows
        for name in re.findall("`(.*?)`", cell)
    }
    assert listed == {
        (module.__name__.removeprefix("fairseq_moe.").replace(".", "/"), patch.name)
        for module in patches.MODULES
        for patch in REGISTRY.patches
        if any(patch is value for value in vars(module).values())
    }


def test_another_librarys_wrapper_is_patched_too():
    owner = module_of(greet=lambda *args, **kwargs: args[0])
    Registry().apply(module_of(a=around(owner, "greet")(lambda call, name: call(f"a({name})"))))
    assert owner.greet("x") == "a(x)"
