from pathlib import Path

from setuptools import find_namespace_packages, setup
from setuptools.command.build_py import build_py

HOOK = "_fairseq_moe_startup"
# Version 5 sends every token through the first two experts of NLLB-MoE.
TRANSFORMERS = "transformers>=4.45,<5"


class BuildWithStartupHook(build_py):
    """Adds the start-up hook, and the .pth file that runs it, to the top of site-packages."""

    def run(self):
        super().run()
        # An editable wheel ignores the build folder and is assembled in the install folder.
        install = self.get_finalized_command("install")
        target = Path(install.install_lib if self.editable_mode else self.build_lib)
        self.copy_file("fairseq_moe/compat/startup.py", str(target / f"{HOOK}.py"))
        (target / f"{HOOK}.pth").write_text(f"import {HOOK}; {HOOK}.install()\n")


setup(
    name="fairseq-moe",
    version="0.2.0",
    description="Mixture-of-Experts translation models for unmodified fairseq",
    long_description=Path("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="MIT",
    python_requires=">=3.10",
    packages=[
        *find_namespace_packages(include=["fairseq_moe*"], exclude=["*.__pycache__"]),
        "fairseq_moe.configs",
    ],
    package_dir={"fairseq_moe.configs": "configs"},
    package_data={"fairseq_moe": ["py.typed"], "fairseq_moe.configs": ["*.yaml"]},
    install_requires=[
        "fairseq==0.12.2",
        "torch>=2.6,<3",
        "sacrebleu>=2,<3",
        "numpy>=1.26",
        "numba>=0.68",
        "matplotlib>=3.6",
        "safetensors>=0.4",
        "sentencepiece>=0.2",
        "protobuf>=4",
        "sentencex>=1,<2",
        "langcodes>=3.5",
        "tqdm",
    ],
    extras_require={
        "test": ["pytest>=8", "ruff", "mypy", TRANSFORMERS, "triton; sys_platform == 'linux'"],
        "gpu-check": [
            "ctranslate2",
            "deepspeed",
            "mixture-of-experts",
            "pytest>=8",
            "transformers>=5",
            "triton",
        ],
        "benchmark": [
            "ctranslate2",
            "deepspeed",
            "mixture-of-experts",
            TRANSFORMERS,
        ],
    },
    entry_points={"console_scripts": ["fairseq-moe = fairseq_moe.cli.main:main"]},
    cmdclass={"build_py": BuildWithStartupHook},
)
