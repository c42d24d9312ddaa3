"""Customization configs: one for each model that the operator registered."""

import json
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from fastapi import APIRouter, Query
from starlette.responses import Response

from burnish.server.http import Json, ServiceDep
from burnish.server.nemo.schemas import ByAgeOrName, Item, ListQuery
from burnish.server.outputs import ModelName
from burnish.server.service import Service
from burnish.utils.errors import did_you_mean
from burnish.utils.http_error import HTTPError

router = APIRouter(prefix="/customization")

TrainingType = Literal["sft", "dpo", "grpo", "distillation"]
"""These are Customizer's own, whatever other methods Burnish has."""
FinetuningType = Literal["lora", "lora_merged", "all_weights"]
_CONTEXT_KEYS = ("max_position_embeddings", "n_positions")
_ONE = "/configs/{namespace}/{name:path}"


class ConfigListing(ListQuery):
    sort: Literal[ByAgeOrName, "updated_at", "-updated_at"] = "created_at"
    filter_name: str | None = None
    filter_namespace: str | None = None
    filter_target_name: str | None = None
    filter_target_base_model: str | None = None
    filter_target_enabled: bool | None = None
    filter_training_type: str | None = None
    filter_finetuning_type: str | None = None

    def matches(self, item: Item, field: str, wanted: Any) -> bool:
        if field == "target_enabled":
            return bool(wanted)
        if field.startswith("target_"):
            return wanted in (item["target"], item["name"])
        if field.endswith("_type"):
            return any(option[field] == wanted for option in item["training_options"])
        return super().matches(item, field, wanted)


@router.get("/configs")
def list_configs(service: ServiceDep, listing: Annotated[ConfigListing, Query()]) -> Response:
    return listing.paginate(_config(service, name) for name in service.settings.models)


@router.get(_ONE)
def get_config(namespace: str, name: str, service: ServiceDep) -> Response:
    models, requested = service.settings.models, f"{namespace}/{name}"
    if (found := registered_name(service, requested)) not in models:
        hint = did_you_mean(requested[:200], (str(ModelName.parse(model)) for model in models))
        raise HTTPError(404, f"There is no config {requested!r:.200}. {hint}")
    return Json(_config(service, found))


@router.api_route("/configs", methods=["POST"], include_in_schema=False)
@router.api_route(_ONE, methods=["PATCH", "DELETE"], include_in_schema=False)
@router.api_route(
    "/targets{rest:path}", methods=["GET", "POST", "PATCH", "DELETE"], include_in_schema=False
)
async def refuse_to_change_models() -> Response:
    raise HTTPError(
        403,
        "This server has no targets, and its operator makes its configs, with --model NAME=MODEL. "
        "/v1/customization/configs lists them. A config's name also serves as a teacher.",
    )


def registered_name(service: Service, requested: str) -> str:
    """Return the operator's name for a config, or else the requested name.

    NeMo's names end in a version and hardware, as in @v1.0.0+A100, which the operator may omit.
    """
    wanted = ModelName.parse(requested)
    spellings = (requested, *wanted.spellings, *wanted._replace(version="").spellings)
    return next((name for name in spellings if name in service.settings.models), requested)


def _config(service: Service, registered: str) -> dict[str, Any]:
    name = ModelName.parse(registered)
    sizes = {"num_gpus": min(1, len(service.resources.gpus)), "num_nodes": 1, "micro_batch_size": 1}
    return {
        "namespace": name.namespace,
        "name": name.versioned_name,
        "target": registered,
        "max_seq_length": _context_length(service.settings.models[registered]),
        "training_options": [
            {"training_type": training, "finetuning_type": finetuning, **sizes}
            for training, finetuning in product(get_args(TrainingType), get_args(FinetuningType))
        ],
    }


def _context_length(model: str) -> int:
    """Return the context length offline, so 0 for a Hub model that no job has fetched yet."""
    from huggingface_hub import try_to_load_from_cache

    with suppress(OSError, ValueError):
        folder = Path(model).expanduser()
        cached = None if folder.is_dir() else try_to_load_from_cache(model, "config.json")
        path = Path(cached) if isinstance(cached, str) else folder / "config.json"
        config = json.loads(path.read_bytes())
        config = config.get("text_config") or config
        return next((int(config[key]) for key in _CONTEXT_KEYS if config.get(key)), 0)
    return 0
