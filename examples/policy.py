"""A recurrent policy that acts step by step, with resets, and learns from whole rollouts by REINFORCE.

An episode shows a cue once, then nothing. At its last step, naming the cue earns 1 and missing it -1.
"""

import jax
import numpy as np
from sources import arguments

import rnn_jax as rnn

options = arguments(__doc__, steps=150)
ROLLOUT, ENVIRONMENTS = 32, 32
net, rng = rnn.Stack([rnn.GRU(32), rnn.Linear(2)]), np.random.default_rng(0)


class Corridors:
    def __init__(self):
        self.left, self.cue = np.zeros((2, ENVIRONMENTS), int)

    def observe(self):
        """The observations, and where a new episode begins."""
        new = self.left == 0
        self.left = np.where(new, rng.integers(3, 9, ENVIRONMENTS), self.left)
        self.cue = np.where(new, rng.integers(2, size=ENVIRONMENTS), self.cue)
        return np.stack([new * (2 * self.cue - 1), self.left == 1], -1, dtype=np.float32), new

    def act(self, actions):
        self.left = self.left - 1
        return np.where(self.left == 0, np.where(actions == self.cue, 1, -1), 0).astype(np.float32)


def collect(actor, world):
    """A rollout may begin inside an episode, so it brings the state that it began with."""
    start, steps = actor.state, []
    for _ in range(ROLLOUT):
        seen, new = world.observe()
        logits = np.asarray(actor(seen, reset=new))
        actions = (logits + rng.gumbel(size=logits.shape)).argmax(-1)
        steps.append({"inputs": seen, "reset": new, "actions": actions, "rewards": world.act(actions)})
    return jax.tree.map(lambda *v: np.stack(v), *steps) | {"start": start}


def loss(params, rollout):
    _, logits = rnn.unroll(net, params, rollout["inputs"], rollout["start"], reset=rollout["reset"])
    return (rollout["rewards"] * rnn.losses.cross_entropy(logits, rollout["actions"], reduce="none")).mean()


step = rnn.TrainStep(loss, rnn.TrainSettings(steps=options.steps, lr=0.02))
learner = step.init(net.init(jax.random.key(0), 2))
actor, world = rnn.Stream(net, learner.params, (ENVIRONMENTS,)), Corridors()
for _ in range(options.steps):
    learner, _ = step(learner, collect(actor, world))
    actor.params = learner.params

rewards = np.array([collect(actor, world)["rewards"] for _ in range(10)])
print(f"{np.mean(rewards[rewards != 0] > 0):.1%} of {np.count_nonzero(rewards)} new episodes end well")
