"""Many series, known inputs, quantiles, and which rows a forecaster learns from and is scored on."""

import io
import json

import numpy as np
import pandas as pd
import pytest

import rnn_jax as rnn
from rnn_jax.diagnostics.evidence import Forecast
from rnn_jax.tasks.forecast_scores import _lag

TINY = {"target": "y", "steps": 2, "hidden": 2, "members": 1}


def shop(name, days, scale, seed):
    """Its last three rows are to be forecast."""
    rng, dates = np.random.default_rng(seed), pd.date_range(end="2024-06-30", periods=days)
    offer = np.append(rng.random(days - 3) < 0.3, [False, True, False])
    true = scale * (1 + 0.3 * (dates.day_of_week == 4)) * (1 + 0.5 * offer)
    y = np.append((true * rng.normal(1, 0.01, days))[:-3], [np.nan] * 3)
    return pd.DataFrame({"Shop": name, "date": dates, "offer": offer.astype(int), "y": y, "true": true})


def test_many_series_with_an_input_known_in_advance(cli, tmp_path):
    shops = [shop("=a", 150, 1e4, 0), shop("b", 120, 0.1, 1), shop("c", 150, 7, 2), shop("d", 30, 50, 3)]
    pd.concat(shops).sample(frac=1, random_state=0).drop(columns="true").to_csv(tmp_path / "a.csv", index=False)
    flags = "--target y --horizon 3 --steps 2 --hidden 2 --members 2 --out run"
    with pytest.raises(SystemExit, match="--id 'Shop'"):
        cli(f"train series a.csv {flags}")
    assert "4 series, by 'Shop'" in cli(f"train series a.csv {flags} --id shop --known offer").err

    later = pd.concat([*shops, shop("new", 80, 300, 4)])
    later.to_csv(tmp_path / "b.csv", index=False)
    found = pd.read_csv(io.StringIO(cli("predict run b.csv --quantiles 0.1 0.5 0.9").out))
    assert list(found) == ["Shop", "date", "y", "y q0.1", "y q0.5", "y q0.9"]
    assert found.Shop.unique().tolist() == ["'=a", "b", "c", "d", "new"]
    assert found.date.tolist() == ["2024-06-28", "2024-06-29", "2024-06-30"] * 5
    np.testing.assert_allclose(found.y, later.true[later.y.isna()], 0.08)
    assert (np.diff(found.iloc[:, 3:]) > 0).all()

    run = rnn.load_run("run")
    with pytest.raises(rnn.InputError, match="'offer' is known in advance, but has no value for 2024-06-30 in the se"):
        run.predict(shops[1][:-1])
    with pytest.raises(rnn.InputError, match="a quantile"):
        run.predict(shops[1], quantiles=[90])
    with pytest.raises(rnn.InputError, match="without a series"):
        run.predict(later.assign(Shop=later.Shop.replace("new", "")))
    assert run.evaluate(later)["rows"] == 77 - run.layout.window  # only the new series


def test_the_scores_are_those_of_the_past_forecasts_and_the_interval_holds(cli, tmp_path):
    rng = np.random.default_rng(0)
    values = rng.normal(size=3000).cumsum()
    frame = pd.DataFrame({"date": pd.date_range("2010-01-01", periods=3000), "y": values})
    frame[:2000].to_csv(tmp_path / "a.csv", index=False)
    frame.to_csv(tmp_path / "b.csv", index=False)
    cli("train series a.csv --target y --horizon 3 --steps 2 --hidden 2 --members 1 --out run")
    drawn = (tmp_path / "run/forecast.svg").read_bytes()
    result = json.loads(cli("eval run b.csv --json --forecasts past.csv --plot past.svg").out)
    assert (tmp_path / "run/forecast.svg").read_bytes() == drawn and "80% interval" in (
        tmp_path / "past.svg"
    ).read_text()

    past = pd.read_csv(tmp_path / "past.csv")
    error = past.y - past["y truth"]
    assert result["rows"] == 1000 and past.time[0] == str(frame.date[2000].date())
    np.testing.assert_allclose(past["y truth"][past.ahead == 1], values[2000:-2], atol=1e-4)
    assert result["loss_by_horizon"] == pytest.approx((error**2).groupby(past.ahead).mean().tolist(), 1e-4)
    assert result["mae"] == pytest.approx(error.abs().mean(), 1e-4)
    assert result["mase"] == pytest.approx(result["mae"] / np.abs(values[7:1400] - values[:1393]).mean(), 1e-4)
    held = past["y truth"].between(past["y q0.1"], past["y q0.9"])
    assert (
        result["coverage"] == pytest.approx(held.mean()) and held.groupby(past.ahead).mean().between(0.74, 0.86).all()
    )
    assert result["verdict"].startswith("No skill: the last value") and result["recurrent_weight"] == 0
    with pytest.raises(SystemExit, match="0 rows that the run has not learnt from"):
        cli("eval run a.csv")
    other = frame[:2000].assign(y=values[:2000] + 5)
    assert rnn.load_run("run").evaluate(other)["rows"] == 2000 - 56


def test_the_forecast_learns_from_the_newest_rows_and_the_score_does_not():
    """The input first has an effect in the test part."""
    rng = np.random.default_rng(0)
    offer = np.append((np.arange(300) >= 255) & (rng.random(300) < 0.5), True)
    frame = pd.DataFrame({"offer": offer * 1.0, "y": np.append((10 * offer + rng.normal(size=301))[:-1], np.nan)})
    run = rnn.train_series(frame, rnn.SeriesSettings(known="offer", **TINY), progress=False)
    assert run.evaluate(part="test")["loss"] > 15 and run.predict(frame).values[0, 0] == pytest.approx(10, abs=1)


def test_a_forecast_that_the_linear_part_makes_is_healthy():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"offer": (offer := rng.random(400)), "y": 10 * offer + rng.normal(size=400)})
    assert not rnn.train_series(frame, rnn.SeriesSettings(known="offer", **TINY), progress=False).diagnose().findings


def test_noise_is_no_skill_and_counts_are_never_negative():
    frame = pd.DataFrame({"y": np.random.default_rng(0).poisson(0.2, 300)})
    run = rnn.train_series(frame, rnn.SeriesSettings(**TINY), progress=False)
    assert run.evaluate()["verdict"].startswith("No skill: the mean")
    assert run.evaluate()["coverage"] > 0.75  # a true 0 lies within an interval that starts at 0
    assert run.past_forecasts().values.min() == 0 == run.predict(frame, [0.01]).values.min()


def test_the_networks_earn_their_weight_on_the_logistic_map(tmp_path):
    values = [0.3]
    for _ in range(600):
        values.append(3.9 * values[-1] * (1 - values[-1]))
    frame, out = pd.DataFrame({"y": np.array(values) - 0.5}), tmp_path / "run"
    settings = rnn.SeriesSettings(target="y", window=2, hidden=16, steps=150, lr=0.03, members=2, dropout=0)
    run = rnn.train_series(frame, settings, out=out, progress=False)
    result = run.evaluate(part="test")
    assert result["loss"] < 0.1 * result["baselines"]["linear"] and "beats every baseline" in result["verdict"]
    assert not np.allclose(run.final.params["write"], run.params["write"])
    forecast = run.predict(frame).values
    assert forecast[0, 0] == pytest.approx(3.9 * values[-1] * (1 - values[-1]) - 0.5, abs=0.1)
    assert rnn.load_run(out).predict(frame).values == forecast
    (out / "final.npz").unlink()  # as if it had been killed after its last step
    assert rnn.load_run(out).evaluate(part="test")["loss"] == result["loss"]
    assert rnn.train_series(frame, settings, out=out, progress=False).predict(frame).values == forecast


@pytest.mark.parametrize("seed", range(5))
def test_a_forecast_in_step_with_the_season_has_no_lag_and_an_echo_has_one(seed):
    rng = np.random.default_rng(seed)
    weekly = 20 * np.sin(np.arange(140) * 2 * np.pi / 7)

    def lag(predicted, truth):
        return _lag(Forecast(*(np.tile(v[14:, None], (7, 1, 1)) for v in (predicted, truth, truth))))

    noisy, walk, noise = weekly + rng.normal(0, 4, 140), rng.normal(size=140).cumsum(), rng.normal(size=140)
    assert lag(0.85 * weekly + 0.15 * np.roll(noisy, 7), noisy) == 0
    assert [lag(np.roll(truth, 7), truth) for truth in (noisy, walk, noise)] == [7, 7, 7]
    assert lag(np.roll(weekly, 2), noisy) == 2
