import zipfile


def write_wheel(folder, version, answer):
    """Write a distribution whose module `library` has that ANSWER."""
    folder.mkdir(exist_ok=True)
    path = folder / f"harness_sample-{version}-py3-none-any.whl"
    info = f"harness_sample-{version}.dist-info"
    files = {
        "library.py": f"ANSWER = {answer}",
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: harness-sample\nVersion: {version}\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/RECORD": "",
    }
    with zipfile.ZipFile(path, "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return path
