//! Chooses one of a daemon's engines, and reads its recent traffic.

use std::path::Path;

use anyhow::bail;
use kvcache_plan::Recording;
use kvcache_proto::v1::{self, Engine, ListEnginesResponse};
use tonic::Response;

use crate::admin;
use crate::output::printable;

pub fn engines(socket: &Path) -> anyhow::Result<ListEnginesResponse> {
    let request = v1::ListEnginesRequest {};
    let mut listed = admin::call_at(socket, async |mut rpc| rpc.list_engines(request).await)?;
    // Engines can have the same name, as data-parallel ones do. Their ids then tell them apart.
    let engines = || listed.engines.iter().flat_map(|own| &own.engine);
    let names: Vec<_> = engines().map(|engine| engine.name.clone()).collect();
    for engine in listed.engines.iter_mut().flat_map(|own| &mut own.engine) {
        if names.iter().filter(|&name| *name == engine.name).count() > 1 {
            engine.name = format!("{}-{:08x}", engine.name, engine.id as u32);
        }
    }
    Ok(listed)
}

/// Returns the one engine that has traffic and suits the names. An engine that has stopped is chosen
/// only if none is running, and then the latest of a model stands for those that it replaced.
pub fn choose<'a>(
    listed: &'a ListEnginesResponse,
    model: Option<&str>,
    name: Option<&str>,
) -> anyhow::Result<&'a Engine> {
    let with_traffic = listed.engines.iter().filter(|own| own.requests > 0);
    let all = Vec::from_iter(with_traffic.filter_map(|own| Some((own.engine.as_ref()?, own))));
    let describe = |engines: &[(&Engine, &v1::RecordedEngine)]| {
        let line = |(Engine { name, model, .. }, own): &(&Engine, &v1::RecordedEngine)| {
            let (name, model) = (printable(name), printable(model));
            let state = if own.is_attached { "" } else { ", stopped" };
            format!("\n  --engine {name}  (--model {model}, {} requests{state})", own.requests)
        };
        engines.iter().map(line).collect::<String>()
    };
    let mut chosen = all.clone();
    let suits = |wanted: Option<&str>, own: &str| wanted.is_none_or(|wanted| wanted.trim() == own);
    chosen.retain(|(engine, _)| suits(model, &engine.model) && suits(name, &engine.name));
    if chosen.iter().any(|(_, own)| own.is_attached) {
        chosen.retain(|(_, own)| own.is_attached);
    } else if chosen.iter().all(|(engine, _)| engine.model == chosen[0].0.model) {
        chosen.truncate(1);
    }
    match chosen[..] {
        [(engine, _)] => Ok(engine),
        [] if all.is_empty() => bail!(
            "no engine has finished a request since this daemon started, or the engine's connector \
             is older than this command: try again after some traffic. Only vLLM reports its \
             traffic, and SGLang does not"
        ),
        [] => bail!("no such engine has traffic. These have:{}", describe(&all)),
        _ => bail!("several engines use this daemon, so name one:{}", describe(&chosen)),
    }
}

pub fn recording(socket: &Path, engine: &Engine) -> anyhow::Result<Recording> {
    let (requests, steps) = admin::call_at(socket, async |mut rpc| {
        let (mut requests, mut steps, mut next) = (Vec::new(), Vec::new(), Some(0));
        while let Some(position) = next {
            let page = rpc.traffic(v1::TrafficRequest { engine: engine.id, position }).await?;
            let page = page.into_inner();
            requests.extend(page.requests);
            steps.extend(page.steps);
            next = page.next;
        }
        Ok(Response::new((requests, steps)))
    })?;
    Recording::new(engine.clone(), requests, steps)
}
