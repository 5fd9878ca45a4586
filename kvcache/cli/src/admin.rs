//! The commands that change a running daemon.

mod prefix;

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, anyhow};
use clap::{Args, Subcommand};
use kvcache_core::ByteSize;
use kvcache_proto::RESPONSE_BYTES_MAX;
use kvcache_proto::v1::{self, admin_client::AdminClient};
use serde_json::json;
use tonic::transport::Channel;
use tonic::{Code, Response, Status};

use self::prefix::Prompt;
use crate::{Socket, output, status};

#[derive(Debug, Subcommand)]
pub enum Command {
    /// List the models that a daemon holds or serves
    #[command(after_help = "Examples:\n  kvcache models --json")]
    Models(Common),
    /// Drop one model's blocks, or all blocks, from DRAM, HBM and the disk
    #[command(
        after_help = "Examples:\n  kvcache clear --model Qwen/Qwen3-32B\n  kvcache clear --all --remote"
    )]
    Clear {
        /// Its name, or the start of a namespace, as `kvcache models` lists them
        #[arg(long, value_name = "NAME", required_unless_present = "all")]
        model: Option<String>,
        /// Every model
        #[arg(long, conflicts_with = "model")]
        all: bool,
        /// From the remote tier too, and so for every host
        #[arg(long)]
        remote: bool,
        #[command(flatten)]
        common: Common,
    },
    /// Keep a prompt's blocks in DRAM for a time
    #[command(
        after_help = "Examples:\n  kvcache pin --model Qwen/Qwen3-32B --tokens prompt.json --for 12h"
    )]
    Pin {
        #[command(flatten)]
        prompt: Prompt,
        /// For how long from now, such as 30m or 12h. 0s ends a pin
        #[arg(long = "for", value_name = "TIME", value_parser = humantime::parse_duration)]
        time: Duration,
        #[command(flatten)]
        common: Common,
    },
    /// Bring a prompt's blocks from the disk or the remote tier into DRAM
    #[command(
        after_help = "Examples:\n  kvcache prefetch --model Qwen/Qwen3-32B --tokens prompt.json"
    )]
    Prefetch {
        #[command(flatten)]
        prompt: Prompt,
        #[command(flatten)]
        common: Common,
    },
    /// Limit the DRAM that a model takes
    #[command(
        after_help = "Examples:\n  kvcache quota --model Qwen/Qwen3-32B --dram 40GiB\n  kvcache quota --model Qwen/Qwen3-32B --none"
    )]
    Quota {
        /// Its name. It need not have attached yet
        #[arg(long, value_name = "NAME")]
        model: String,
        /// The most that it may take, such as 40GiB
        #[arg(
            long,
            value_name = "SIZE",
            required_unless_present = "none",
            allow_negative_numbers = true
        )]
        dram: Option<ByteSize>,
        /// End its quota
        #[arg(long, conflicts_with = "dram")]
        none: bool,
        #[command(flatten)]
        common: Common,
    },
    /// Grow or shrink the DRAM pool while it serves
    #[command(after_help = "Examples:\n  kvcache resize --dram 96GiB")]
    Resize {
        /// Its new size, such as 96GiB
        #[arg(long, value_name = "SIZE", allow_negative_numbers = true)]
        dram: ByteSize,
        #[command(flatten)]
        common: Common,
    },
}

#[derive(Debug, Args)]
pub struct Common {
    #[command(flatten)]
    socket: Socket,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Common {
    fn call<T>(
        &self,
        call: impl AsyncFnOnce(AdminClient<Channel>) -> Result<Response<T>, Status>,
    ) -> anyhow::Result<T> {
        call_daemon(&self.socket.path(), call)
    }

    fn print(&self, report: &serde_json::Value, text: String) -> anyhow::Result<()> {
        output::print(report, self.json, |_| text)
    }

    fn models(&self) -> anyhow::Result<Vec<v1::Model>> {
        Ok(self.call(async |mut rpc| rpc.list_models(v1::ListModelsRequest {}).await)?.models)
    }
}

fn call_daemon<T>(
    socket: &Path,
    call: impl AsyncFnOnce(AdminClient<Channel>) -> Result<Response<T>, Status>,
) -> anyhow::Result<T> {
    // The call itself may take minutes, so a frozen daemon is found out first.
    status::fetch(socket)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(async {
        let rpc = AdminClient::new(kvcache_client::connect_grpc(socket).await?);
        match call(rpc.max_decoding_message_size(RESPONSE_BYTES_MAX)).await {
            Ok(reply) => Ok(reply.into_inner()),
            Err(status) if status.code() == Code::Unimplemented => {
                Err(anyhow!("the daemon is of an earlier release, which lacks this call"))
            }
            Err(status) => Err(anyhow!("{}", status.message())),
        }
    })
}

pub fn run(command: &Command) -> anyhow::Result<()> {
    match command {
        Command::Models(common) => {
            let models = common.models()?;
            common.print(&json!({ "models": models }), status::model_table(&models))
        }
        &Command::Clear { ref model, all, remote, ref common } => {
            let request =
                v1::ClearRequest { model: model.clone().unwrap_or_default(), all, remote };
            let blocks = common.call(async |mut rpc| rpc.clear(request).await)?.blocks;
            let tiers: Vec<_> =
                blocks.iter().map(|(tier, count)| format!("{count} in {tier}")).collect();
            common.print(
                &json!({ "blocks": blocks }),
                format!("Blocks cleared: {}", tiers.join(", ")),
            )
        }
        Command::Pin { prompt, time, common } => {
            let (keys, seconds) = (prompt.keys(&common.models()?)?, time.as_secs_f64());
            let request = v1::PinRequest { prefixes: keys.prefixes(), seconds };
            let tokens = keys.tokens_in(&common.call(async |mut rpc| rpc.pin(request).await)?);
            let text = match tokens {
                _ if time.is_zero() => Some("The prompt is not pinned".into()),
                0 => None,
                _ => Some(format!(
                    "Pinned {tokens} of {} tokens for {}",
                    keys.tokens,
                    humantime::format_duration(*time)
                )),
            };
            common.print(&json!({ "tokens": tokens }), text.context(prefix::NOT_CACHED)?)
        }
        Command::Prefetch { prompt, common } => {
            let keys = prompt.keys(&common.models()?)?;
            let request = v1::PrefetchRequest { prefixes: keys.prefixes() };
            let tokens = keys.tokens_in(&common.call(async |mut rpc| rpc.prefetch(request).await)?);
            common.print(
                &json!({ "tokens": tokens }),
                format!("DRAM has {tokens} of {} tokens", keys.tokens),
            )
        }
        Command::Quota { model, dram, common, .. } => {
            let request =
                v1::SetQuotaRequest { model: model.clone(), bytes: dram.map(|size| size.0) };
            common.call(async |mut rpc| rpc.set_quota(request).await)?;
            let size = dram.map_or("none".into(), |size| size.to_string());
            let mut text = format!("Quota of {}: {size}", status::printable(model));
            if dram.is_some() && !common.models()?.iter().any(|known| known.name == *model) {
                text += ". No model has that name yet";
            }
            common.print(&json!({ "model": model, "quota_bytes": dram.map(|size| size.0) }), text)
        }
        Command::Resize { dram, common } => {
            let request = v1::ResizeRequest { dram_bytes: dram.0 };
            let bytes = common.call(async |mut rpc| rpc.resize(request).await)?.capacity_bytes;
            common.print(
                &json!({ "capacity_bytes": bytes }),
                format!("The DRAM pool has {}", ByteSize(bytes)),
            )
        }
    }
}
