"""Makes vLLM's config from the arguments of `vllm serve`, with vLLM's own parser."""

from collections.abc import Sequence
from typing import Any, NoReturn

from vllm.config import KVTransferConfig, VllmConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser

_CONNECTOR = "KVCacheConnector"


class _Parser(FlexibleArgumentParser):  # type: ignore[misc]
    def error(self, message: str) -> NoReturn:
        raise ValueError(message)


def make_config(arguments: Sequence[str]) -> VllmConfig:
    """Raises whatever `vllm serve` would raise for these arguments."""
    parser = _Parser()
    ServeSubcommand().subparser_init(parser.add_subparsers(dest="subparser"))
    parsed = parser.parse_args(["serve", *arguments])
    parsed.model = parsed.model_tag or parsed.model
    engine_args = AsyncEngineArgs.from_cli_args(parsed)
    return engine_args.create_engine_config(UsageContext.OPENAI_API_SERVER)


def own_transfer_config(config: VllmConfig) -> Any:
    """This connector's part of `--kv-transfer-config`, which may name others too."""
    outer = config.kv_transfer_config
    children = outer.kv_connector_extra_config.get("connectors", ()) if outer else ()
    for transfer in (outer, *(KVTransferConfig(**child) for child in children)):
        if transfer is not None and transfer.kv_connector == _CONNECTOR:
            return transfer
    raise ValueError(f"--kv-transfer-config does not name {_CONNECTOR}")
