"""A Hydra application, whose function builds objects from the config, logs, and writes in the run's folder."""

# varies: */hydra.yaml
import logging
import pathlib
import sys

import hydra
from hydra.core.hydra_config import HydraConfig

import coexist

log = logging.getLogger(__name__)


@coexist.task
def train(config):
    schedule = hydra.utils.instantiate(config.schedule)
    log.info("the first rate is %s", schedule.at(0))
    pathlib.Path("rates.txt").write_text(str([schedule.at(step) for step in range(config.steps)]))
    return schedule, config.job, config.data, HydraConfig.get().overrides.task[0], hydra.utils.get_original_cwd()


@hydra.main(config_path="conf", config_name="config", version_base=None)
def main(config):
    train(config)


if __name__ == "__main__":
    sys.argv[1:] = ["rate=0.5", "hydra.run.dir=out", "hydra.job.chdir=true"]
    main()
