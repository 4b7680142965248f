"""Finds or downloads Multi30k, which this project may not redistribute."""

from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

from torch.hub import download_url_to_file

from fairseq_moe.errors import InputError


@dataclass(frozen=True)
class Corpus:
    url: str
    prefixes: dict[str, str]
    """For train, valid and test."""
    checksums: dict[str, str]
    """The SHA-256 of each file."""

    def fetch(self, target: Path, folder: Path | None) -> None:
        """Fill `target` from anywhere below `folder`, or else from the web."""
        target.mkdir(parents=True, exist_ok=True)
        for name, checksum in self.checksums.items():
            path = target / name
            if path.exists() and _checksum(path) == checksum:
                continue
            if folder:
                path.write_bytes(_find(folder, name, checksum).read_bytes())
                continue
            try:
                download_url_to_file(f"{self.url}/{name}", str(path), checksum, progress=False)
            except (OSError, RuntimeError) as error:
                raise InputError(
                    f"cannot download {self.url}/{name} ({error}); try again, or give --corpus."
                ) from error


def _checksum(path: Path) -> str:
    return sha256(path.read_bytes()).hexdigest()


def _find(folder: Path, name: str, checksum: str) -> Path:
    """By content, since copies of the corpus name and nest their files differently."""
    for path in filter(Path.is_file, folder.rglob(f"*{Path(name).suffix}")):
        if _checksum(path) == checksum:
            return path
    raise InputError(f"{folder} holds no unchanged copy of {name}; drop --corpus to download it.")


GITHUB = "https://raw.githubusercontent.com"
RAW = Corpus(
    f"{GITHUB}/multi30k/dataset/a3d2e0d26b56f3846f66a952536ffed4e401d05a/data/task1/raw",
    {"train": "train", "valid": "val", "test": "test_2016_flickr"},
    {
        "test_2016_flickr.cs.gz": "200a4a74cc9560f051924abb9803be008d1908d77f747e9141aeb86dfd2797f1",
        "test_2016_flickr.de.gz": "9204244e408ccb38d2a55cfcd344df15005fc42a07a6e55ca6c52b6ababb8cc8",
        "test_2016_flickr.en.gz": "611d361c6334bc7246101d48097c13cf5c4413c5befc793cc629934359d532d9",
        "test_2016_flickr.fr.gz": "6d326e188d259fb1d04ac19eae3af956559b3a0b93d7635e56c90987c40c8b90",
        "train.cs.gz": "a65adb8b32e3bc664f21ecba7a6e7f6950fd1f405e135f7c312faabdb6255077",
        "train.de.gz": "726e39b2fa9eb9ffb6dc763fb35a179f80fae06ffc5d28b6ace5faa883de28a6",
        "train.en.gz": "d79cfa999dd4c51d2cb42499b6796d5a882c3a8a961923c25a898c90f8bbd56f",
        "train.fr.gz": "622e75069e9f4c577425c4f277116ce66e63a2401c0a2312d90073cb12379a3c",
        "val.cs.gz": "b63226e05c4bd5dd6a42897d74b86a1b9d2c31498252c572b1ea7f7996927fcc",
        "val.de.gz": "f0cba2f995189cf5770f29a8a9a537a3ad3f51657ad873405082ff6863a5e75a",
        "val.en.gz": "14f7d25ddd868909a9213e361768460edcacdd6ab9d1e77b92560dc10c10dc28",
        "val.fr.gz": "ca3106f1a72390591d25f6c45cb4cd39dec4cd3f123e099748a3ce5256c160e9",
    },
)
SEGMENTED = Corpus(
    f"{GITHUB}/LividWo/Revisit-MMT/dc368d0af8d60270b8f4aaa2f3ac58771c551da3/data/multi30k-en-de",
    {"train": "train", "valid": "valid", "test": "test.2016"},
    {
        "test.2016.de": "375c20d50f4c486149a78dfcfb161a430a04ddabe2b7d150f0c7811dc455ac60",
        "test.2016.en": "13b5fe3f92f78c54446d66afcaaa0a00a33ab653a8411f16812c9c5ca3795d6d",
        "train.de": "b2c74def7ec129f7ea7023a51501c77174c377ef06c6ccc2f031adcfb5cfadbd",
        "train.en": "0ffe3e3bac16e6aa33ef0dd6a7dca81587479b0d18dff0db2a92ac3f32b00c86",
        "valid.de": "eeb95680d6a06eafb13e3494eed9f9fa99783b892f4a3c72dd36e7ce2e000b68",
        "valid.en": "193d0d18fef5d1bc9d1cddafa13a644de3c5d6a24b45ac44476dcc5e96bfac6e",
    },
)
