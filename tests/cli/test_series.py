import json
import shutil
from pathlib import Path

import numpy as np
import pytest


def write_series(path, values, name="load", order=1):
    days = np.datetime64("2020-01-01") + np.arange(len(values)).astype("timedelta64[D]")
    path.write_text(
        f"date,{name}\n" + "".join([f"{day},{v:.4f}\n" for day, v in zip(days, values, strict=True)][::order])
    )


def weekly(rows):
    return -5000 + 100 * np.sin(2 * np.pi * np.arange(rows) / 7) + np.arange(rows)


def test_train_score_and_predict_in_the_files_units(cli, tmp_path):
    values = weekly(200) + np.random.default_rng(0).normal(size=200)
    write_series(tmp_path / "a.csv", values, "=load")
    command = "train series a.csv --horizon 3 --steps 30 --hidden 8 --out run --target =LOAD"
    assert "beats both baselines" in cli(command).out and (tmp_path / "run/forecast.svg").exists()
    result = json.loads(cli("eval run --json").out)
    ahead = np.arange(140, 168)[:, None] + np.arange(3)
    assert result["baselines"]["last_value"] == pytest.approx(
        np.mean((values[ahead] - values[ahead[:, :1] - 1]) ** 2), rel=1e-3
    )
    assert result["baselines"]["seasonal"] == pytest.approx(np.mean((values[ahead] - values[ahead - 7]) ** 2), rel=1e-3)
    assert result["loss"] < 10 and result["step"] == 30 and result["lag"] == 0

    forecast = cli("predict run a.csv").out
    header, *rows = (line.split(",") for line in forecast.splitlines())
    assert header == ["date", "'=load"] and [row[0] for row in rows] == ["2020-07-19", "2020-07-20", "2020-07-21"]
    np.testing.assert_allclose([float(row[1]) for row in rows], weekly(203)[200:], atol=8)

    write_series(tmp_path / "a.csv", values, "=load", order=-1)
    assert cli("predict run a.csv").out == forecast and "Nothing left to train" in cli(command).err
    write_series(tmp_path / "short.csv", values[:5], "=load")
    with pytest.raises(SystemExit, match="needs 24"):
        cli("predict run short.csv")


def test_a_random_walk_is_called_an_echo(cli, tmp_path):
    write_series(tmp_path / "a.csv", np.random.default_rng(0).normal(size=1500).cumsum())
    cli("train series a.csv --target load --steps 20 --hidden 4 --out run")
    assert json.loads(cli("eval run --json").out)["lag"] == 1
    assert "forecast-echoes-input" in cli("diagnose run").out


def test_a_stored_run_of_format_1_opens_whole(cli, tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "stored_runs/format-1-series", tmp_path / "run")
    recorded = json.loads((tmp_path / "run/metrics.jsonl").read_text().splitlines()[-1])
    result = json.loads(cli("eval run --json --latest").out)
    assert result["standardised_loss"] == pytest.approx(recorded["validation_loss"], rel=1e-3)
    write_series(tmp_path / "a.csv", weekly(60))
    assert cli("predict run a.csv").out.startswith("date,load\n2020-03-01,-")
