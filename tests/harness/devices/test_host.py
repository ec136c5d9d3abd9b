from harness.devices.host import other_accelerator


def test_another_makers_accelerator_is_found_by_its_device_file(tmp_path, monkeypatch):
    monkeypatch.setattr("platform.system", lambda: "Linux")
    (tmp_path / "dev").mkdir()
    assert other_accelerator(tmp_path) is None
    (tmp_path / "dev/kfd").touch()
    assert other_accelerator(tmp_path) == "an AMD GPU"
    monkeypatch.setattr("platform.system", lambda: "Darwin")
    monkeypatch.setattr("platform.machine", lambda: "arm64")
    assert other_accelerator(tmp_path) == "an Apple GPU"
