"""Two actors and a learner share one replay buffer with priorities: a ring of records.

    python examples/replay_buffer.py [--steps 20000] [--capacity 4096]

The actors wander through a grid at random. The learner finds the shortest way to its far corner by
Q-learning, and draws most often the transitions that surprised it most.
"""

import argparse
import multiprocessing
import sys
import tempfile
from pathlib import Path

import numpy as np

from tastore import records
from tastore.records import Field

SIDE, DISCOUNT, BATCH, LEAST_UPDATES = 5, 0.9, 128, 200
MOVES = np.array([[0, 1], [1, 0], [0, -1], [-1, 0]])
FIELDS = {
    "state": Field("int64", [2]),
    "action": "int64",
    "reward": "float32",
    "next_state": Field("int64", [2]),
    "priority": "float32",
}


def move(state, action):
    """Return the next state and the reward, for one transition or many. A reward ends the walk."""
    following = np.clip(state + MOVES[action], 0, SIDE - 1)
    return following, (following == SIDE - 1).all(axis=-1).astype("float32")


def act(ring, seed, steps):
    rng, state = np.random.default_rng(seed), np.zeros(2, "int64")
    for action in rng.integers(len(MOVES), size=steps):
        following, reward = move(state, action)
        transition = {"state": state, "action": action, "reward": reward, "next_state": following}
        ring.append({**transition, "priority": 1.0})  # The highest, so that it is soon drawn.
        state = np.zeros(2, "int64") if reward else following


def learn(ring, values, rng):
    """Update `values` from one batch, and count its transitions whose fields disagree."""
    before = ring.appended
    priorities = ring["priority"][:].astype("float64")
    indices = rng.choice(len(priorities), BATCH, p=priorities / priorities.sum())
    batch = ring[indices]  # From one commit, whatever the actors overwrite meanwhile.

    taken = (*batch["state"].T, batch["action"])
    later = DISCOUNT * values[*batch["next_state"].T].max(axis=1)
    surprise = np.where(batch["reward"] > 0, batch["reward"], later) - values[taken]
    values[taken] += surprise  # The grid has no chance in it, so a whole step is right.
    # Leave out what actors have overwritten since. One may still do so just before the commit: the
    # newer transition then gets the older one's priority, which only delays its turn.
    is_same = (indices - before) % ring.capacity >= ring.appended - before
    updated = {"priority": np.abs(surprise[is_same]).clip(0.01, 1)}
    ring.scatter(indices[is_same], updated, replace=True)

    following, reward = move(batch["state"], batch["action"])
    return ((following != batch["next_state"]).any(axis=1) | (reward != batch["reward"])).sum()


def walk_length(values):
    state = np.zeros(2, "int64")
    for length in range(1, SIDE**2):
        state, reward = move(state, values[*state].argmax())
        if reward:
            return length
    return None


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=20_000, help="of each actor")
    parser.add_argument("--capacity", type=int, default=4096)
    options = parser.parse_args()

    with (
        tempfile.TemporaryDirectory() as folder,
        records.create(Path(folder) / "replay", FIELDS, capacity=options.capacity) as ring,
    ):
        actors = [
            multiprocessing.Process(target=act, args=(ring, seed, options.steps), daemon=True)
            for seed in (1, 2)
        ]
        for actor in actors:
            actor.start()
        ring.wait(0, timeout=60)
        values, rng = np.zeros((SIDE, SIDE, len(MOVES))), np.random.default_rng(0)
        updates = torn = 0
        while updates < LEAST_UPDATES or any(actor.is_alive() for actor in actors):
            torn += learn(ring, values, rng)
            updates += 1
        if any(actor.exitcode for actor in actors):
            sys.exit("An actor failed.")
        print(f"The actors appended {ring.appended:,} transitions; the ring holds {len(ring):,}.")
    print(f"The learner drew {updates * BATCH:,}, of which {torn} were torn.")
    print(f"Its walk takes {walk_length(values)} moves; the shortest takes {2 * (SIDE - 1)}.")


if __name__ == "__main__":
    main()
