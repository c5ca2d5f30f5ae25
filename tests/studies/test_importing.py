import json

import pytest

import benchlib
from benchlib import InputError, grid
from benchlib.studies.compare import compare_runs
from benchlib.studies.compare.importing import import_results

RESULT = {
    "forward_times": [0.1, 0.3],
    "backward_times": [0.4, 0.6],
    "total_times": [0.5, 0.9],
    "gpu_name": "Some GPU",
    "cudnn_version": 5105,
    "opt": {"model_t7": "m/resnet-18.t7", "batch_size": 16, "image_height": 8, "image_width": 8},
}


def imported(folder, *results):
    for number, result in enumerate(results):
        (folder / f"{number}.json").write_text(json.dumps(result), encoding="utf-8-sig")
    import_results(folder, folder / "run")
    return benchlib.load(folder / "run")


def test_the_published_means_come_back(data, tmp_path):
    assert import_results(data / "cnn-benchmarks", tmp_path)[0] == 57
    table = benchlib.load(tmp_path).table().query("model == 'resnet50'").set_index("machine")
    means = (table[["forward_mean_s", "backward_mean_s", "mean_s"]] * 1e3).round(2)
    assert means.loc["TITAN X, cuDNN 5.1"].tolist() == [35.03, 68.54, 103.58]
    assert means.loc["cpu"].tolist() == [2477.61, 4149.64, 6627.25]


def test_a_repeated_configuration_becomes_a_further_round(tmp_path):
    table = imported(tmp_path, RESULT, RESULT, RESULT | {"cudnn_version": "none"}).table()
    assert table[["machine", "model", "rounds"]].values.tolist() == [
        ["Some GPU, cuDNN 5.1", "resnet18", 2],
        ["Some GPU, no cuDNN", "resnet18", 1],
    ]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"total_times": [1]}, "differ in length"),
        ({"forward_times": [0.1, -1]}, "forward_times.1"),
        ({"opt": {}}, "opt.model_t7"),
    ],
)
def test_a_bad_file_is_named_and_nothing_is_written(tmp_path, change, words):
    with pytest.raises(InputError, match=rf"1\.json.*{words}"):
        imported(tmp_path, RESULT, RESULT | change)
    assert not (tmp_path / "run").exists()


def test_a_local_total_leaves_out_the_update_beside_published_ones(measure, tmp_path):
    def convnet(**_):
        phases = {"forward": int, "backward": int, "update": lambda: sum(range(200_000))}
        return benchlib.Workload(phases=phases)

    published = imported(tmp_path, RESULT).folder
    cases = grid(model=["resnet18", "vgg16"], batch=16, size=8, mode="training")
    own = measure(convnet, cases, out=tmp_path / "mine")
    times = compare_runs([own.folder, published], None, 5).times.set_index("source")
    assert times.index.tolist() == ["mine", "Some GPU, cuDNN 5.1"]
    assert times.iloc[1][["forward_s", "backward_s", "total_s"]].tolist() == [0.2, 0.5, 0.7]
    assert times.total_s["mine"] < own.table().update_s[0]
