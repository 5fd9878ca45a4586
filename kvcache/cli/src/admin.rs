//! The commands that change a running daemon.

pub mod pins;
pub mod prefix;

use std::path::Path;
use std::time::Duration;

use anyhow::{anyhow, bail, ensure};
use clap::Subcommand;
use kvcache_core::ByteSize;
use kvcache_proto::RESPONSE_BYTES_MAX;
use kvcache_proto::v1::{self, admin_client::AdminClient};
use serde_json::json;
use tonic::transport::Channel;
use tonic::{Code, Response, Status};

use self::prefix::Prompt;
use crate::flags::ClientFlags;
use crate::{output, status};

#[derive(Debug, Subcommand)]
pub enum Command {
    /// List the models that have cached blocks or an attached engine
    Models(ClientFlags),
    /// Drop one model's blocks, or all blocks, from DRAM, HBM and the disk
    Clear {
        /// The model's name, or the start of its namespace, as `kvcache models` lists them
        #[arg(long, value_name = "NAME", required_unless_present = "all")]
        model: Option<String>,
        /// Clear every model
        #[arg(long, conflicts_with = "model")]
        all: bool,
        /// Also clear the remote store, which affects every host that shares it
        #[arg(long)]
        remote: bool,
        #[command(flatten)]
        flags: ClientFlags,
    },
    /// Keep a prompt's blocks in DRAM for a time
    Pin {
        #[command(flatten)]
        prompt: Prompt,
        /// How long to keep the blocks, such as 30m or 12h. 0s removes the pin
        #[arg(long = "for", value_name = "TIME", value_parser = crate::parse_duration)]
        time: Duration,
        #[command(flatten)]
        flags: ClientFlags,
    },
    /// List the pinned prompts
    Pins(ClientFlags),
    /// End a pin
    Unpin {
        /// The pin's id, as `kvcache pins` lists it
        id: String,
        #[command(flatten)]
        flags: ClientFlags,
    },
    /// Bring a prompt's blocks from the disk or the remote tier into DRAM
    Prefetch {
        #[command(flatten)]
        prompt: Prompt,
        #[command(flatten)]
        flags: ClientFlags,
    },
    /// Limit how much of the DRAM pool a model may use
    Quota {
        /// The model's name. Its engine need not be running yet
        #[arg(long, value_name = "NAME")]
        model: String,
        /// The most DRAM that the model may use, such as 40GiB
        #[arg(long, value_name = "SIZE", allow_negative_numbers = true)]
        #[arg(required_unless_present = "none")]
        dram: Option<ByteSize>,
        /// Remove the model's quota
        #[arg(long, conflicts_with = "dram")]
        none: bool,
        #[command(flatten)]
        flags: ClientFlags,
    },
    /// Grow or shrink the DRAM pool without restarting the daemon
    Resize {
        /// The pool's new size, such as 96GiB
        #[arg(long, value_name = "SIZE", allow_negative_numbers = true)]
        dram: ByteSize,
        #[command(flatten)]
        flags: ClientFlags,
    },
}

pub fn call<T>(
    flags: &ClientFlags,
    call: impl AsyncFnOnce(AdminClient<Channel>) -> Result<Response<T>, Status>,
) -> anyhow::Result<T> {
    call_at(&flags.socket.path(), call)
}

pub fn call_at<T>(
    socket: &Path,
    call: impl AsyncFnOnce(AdminClient<Channel>) -> Result<Response<T>, Status>,
) -> anyhow::Result<T> {
    // An admin call may take minutes and so has no timeout. This quick one detects a frozen daemon.
    status::fetch(socket)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(async {
        let rpc = AdminClient::new(kvcache_client::connect_grpc(socket).await?);
        let reply = call(rpc.max_decoding_message_size(RESPONSE_BYTES_MAX)).await;
        reply.map(Response::into_inner).map_err(|status| match status.code() {
            Code::Unimplemented => anyhow!("the daemon is too old for this command: upgrade it"),
            _ => anyhow!("{}", status.message()),
        })
    })
}

pub fn models(flags: &ClientFlags) -> anyhow::Result<Vec<v1::Model>> {
    Ok(call(flags, async |mut rpc| rpc.list_models(v1::ListModelsRequest {}).await)?.models)
}

fn print(flags: &ClientFlags, report: serde_json::Value, text: String) -> anyhow::Result<()> {
    output::print(&report, flags.json, |_| text)
}

pub fn run(command: &Command) -> anyhow::Result<()> {
    match command {
        Command::Models(flags) => {
            let models = models(flags)?;
            print(flags, json!({ "models": models }), status::model_table(&models))
        }
        &Command::Clear { ref model, all, remote, ref flags } => {
            let request =
                v1::ClearRequest { model: model.clone().unwrap_or_default(), all, remote };
            let blocks = call(flags, async |mut rpc| rpc.clear(request).await)?.blocks;
            let tiers: Vec<_> =
                blocks.iter().map(|(tier, count)| format!("{count} in {tier}")).collect();
            let text = format!("Blocks cleared: {}", tiers.join(", "));
            print(flags, json!({ "blocks": blocks }), text)
        }
        Command::Pin { prompt, time, flags } => {
            let (keys, seconds) = (prompt.keys(&models(flags)?)?, time.as_secs_f64());
            let request = v1::PinRequest { prefixes: keys.prefixes(), seconds };
            let tokens = keys.tokens_in(&call(flags, async |mut rpc| rpc.pin(request).await)?);
            let duration = humantime::format_duration(*time);
            let text = match tokens {
                _ if time.is_zero() => "The prompt is not pinned".into(),
                0 => bail!(prefix::NOT_CACHED),
                _ => format!("Pinned {tokens} of {} tokens for {duration}", keys.tokens),
            };
            print(flags, json!({ "tokens": tokens }), text)
        }
        Command::Pins(flags) => pins::show(flags),
        Command::Unpin { id, flags } => pins::end(id, flags),
        Command::Prefetch { prompt, flags } => {
            let keys = prompt.keys(&models(flags)?)?;
            let request = v1::PrefetchRequest { prefixes: keys.prefixes() };
            let tokens = keys.tokens_in(&call(flags, async |mut rpc| rpc.prefetch(request).await)?);
            ensure!(tokens > 0, prefix::NOT_CACHED);
            let text = format!("DRAM has {tokens} of {} tokens", keys.tokens);
            print(flags, json!({ "tokens": tokens }), text)
        }
        Command::Quota { model, dram, flags, .. } => {
            let bytes = dram.map(|size| size.0);
            let request = v1::SetQuotaRequest { model: model.clone(), bytes };
            call(flags, async |mut rpc| rpc.set_quota(request).await)?;
            let size = dram.map_or("none".into(), |size| size.to_string());
            let mut text = format!("Quota of {}: {size}", output::printable(model));
            if dram.is_some() && !models(flags)?.iter().any(|known| known.name == *model) {
                text += ". No model has that name yet";
            }
            print(flags, json!({ "model": model, "quota_bytes": bytes }), text)
        }
        Command::Resize { dram, flags } => {
            let request = v1::ResizeRequest { dram_bytes: dram.0 };
            let bytes = call(flags, async |mut rpc| rpc.resize(request).await)?.capacity_bytes;
            let text = format!("The DRAM pool has {}", ByteSize(bytes));
            print(flags, json!({ "capacity_bytes": bytes }), text)
        }
    }
}
