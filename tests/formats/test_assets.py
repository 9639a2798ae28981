import pytest

import unflow
from unflow.formats import resolve_inside

HASH = "ab" * 32


@pytest.fixture
def root(tmp_path):
    (tmp_path / "secret").write_text("secret")
    return tmp_path.resolve()


def write(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("words")
    return path


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(target)
    return path


def test_a_file_inside_is_found_by_any_name(root):
    words = write(root / "model/assets/words.txt")
    for name in ("assets/words.txt", b"assets/../assets/words.txt", words):
        assert resolve_inside(root / "model", name) == words
    assert resolve_inside(link(root / "current", "model"), "assets/words.txt") == words


@pytest.mark.parametrize(
    "name", ["../secret", "{root}/secret", "../model2/words", "file", "folder/secret", "loop/../file", "a\0"]
)
def test_a_name_that_leaves_the_folder_is_refused(root, name):
    write(root / "model2/words")
    link(root / "model/file", "../secret")
    link(root / "model/folder", root)
    link(root / "model/loop", "loop")
    with pytest.raises(unflow.Error, match="the model names the file"):
        resolve_inside(root / "model", name.format(root=root))


def test_a_kubernetes_volumes_links_are_followed(root):
    words = write(root / "volume/..2024_01_01/assets/words.txt")
    link(root / "volume/..data", "..2024_01_01")
    link(root / "volume/assets", "..data/assets")
    assert resolve_inside(root / "volume", "assets/words.txt") == words


@pytest.mark.parametrize("shared", [False, True])
def test_the_hugging_face_caches_links_are_followed(root, shared):
    repository = root / "hub/models--owner--name"
    blob = write(root / "hub/blobs/ab" / HASH if shared else repository / "blobs" / HASH)
    if shared:
        link(repository / "blobs" / HASH, blob)
    snapshot = repository / "snapshots/0123"
    link(snapshot / "assets/words.txt", f"../../../blobs/{HASH}")
    assert resolve_inside(snapshot, "assets/words.txt") == blob
    assert resolve_inside(snapshot, blob) == blob


def test_a_folder_that_imitates_the_cache_gains_nothing(root):
    repository = root / "models--owner--name"
    link(repository / "blobs" / HASH, root / "secret")
    link(repository / "snapshots/0123/words.txt", f"../../blobs/{HASH}")
    with pytest.raises(unflow.Error, match="outside its folder"):
        resolve_inside(repository / "snapshots/0123", "words.txt")
