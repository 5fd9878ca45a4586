use std::error::Error;
use std::path::PathBuf;

use prost::Message;

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=kvcache");
    let descriptors = protox::compile(["kvcache/v1/kvcache.proto"], ["."])?;
    let out = PathBuf::from(std::env::var("OUT_DIR")?);
    std::fs::write(out.join("descriptors.bin"), descriptors.encode_to_vec())?;

    let mut builder = tonic_prost_build::configure().bytes(".").btree_map(".");
    // This keeps a message of many empty requests from growing a hundredfold as it is decoded.
    builder = builder.boxed(".kvcache.v1.GrantRequest.open");
    let printed_as_json = "StatusResponse Tier Model Client Eviction SizeEstimate Histogram \
                           ExplainResponse TokenCounts Cause Outcome Miss Mismatch Setting";
    for message in printed_as_json.split_whitespace() {
        builder =
            builder.type_attribute(format!(".kvcache.v1.{message}"), "#[derive(serde::Serialize)]");
    }
    Ok(builder.compile_fds(descriptors)?)
}
