"""Run a recipe of tinker-cookbook without its price look-up. It takes NAME KEY=VALUE ..."""

import runpy
import sys

from tinker_cookbook.utils import cost_estimation

cost_estimation.load_model_pricing = lambda **options: None
runpy.run_module(f"tinker_cookbook.recipes.{sys.argv.pop(1)}.train", run_name="__main__")
