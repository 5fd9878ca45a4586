//! Reads from sysfs which NUMA nodes have memory, and which have GPUs.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

const PCI_DEVICES: &str = "/sys/bus/pci/devices";

pub(crate) fn node_of_pci_device(bus_id: &str) -> Option<u32> {
    node_of(&Path::new(PCI_DEVICES).join(bus_id.to_lowercase()))
}

/// The nodes that have memory.
pub fn memory_nodes() -> Vec<u32> {
    parse_list(&read(Path::new("/sys/devices/system/node"), "has_memory"))
}

/// The nodes of the host's GPUs. It needs no driver, so it works in a sidecar that has no GPU.
pub fn gpu_nodes() -> Vec<u32> {
    gpu_nodes_in(Path::new(PCI_DEVICES))
}

fn gpu_nodes_in(folder: &Path) -> Vec<u32> {
    let is_gpu = |device: &Path| {
        let class = read(device, "class");
        // NVIDIA or AMD, and a display controller or an accelerator.
        ["0x10de", "0x1002"].contains(&read(device, "vendor").as_str())
            && (class.starts_with("0x03") || class.starts_with("0x12"))
    };
    let devices = folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
    let nodes = devices.filter(|device| is_gpu(device)).filter_map(|device| node_of(&device));
    nodes.collect::<BTreeSet<_>>().into_iter().collect()
}

/// Linux gives -1 for an unknown node, which parses as `None`.
fn node_of(device: &Path) -> Option<u32> {
    read(device, "numa_node").parse().ok()
}

fn read(folder: &Path, name: &str) -> String {
    fs::read_to_string(folder.join(name)).unwrap_or_default().trim().into()
}

fn parse_list(list: &str) -> Vec<u32> {
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        Some(first.parse::<u32>().ok()?..=last.parse().ok()?)
    };
    list.split(',').filter_map(range).flatten().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_known_nodes_of_gpus_are_listed() {
        let folder = tempfile::tempdir().unwrap();
        let devices = [
            ["0x10de", "0x030200", "1"],
            ["0x1002", "0x120000", "3"],
            ["0x10de", "0x030200", "-1"],
            ["0x10de", "0x068000", "2"],
            ["0x1a03", "0x030000", "0"],
        ];
        for (index, values) in devices.iter().enumerate() {
            let device = folder.path().join(index.to_string());
            fs::create_dir(&device).unwrap();
            for (name, value) in ["vendor", "class", "numa_node"].iter().zip(values) {
                fs::write(device.join(name), format!("{value}\n")).unwrap();
            }
        }
        assert_eq!(gpu_nodes_in(folder.path()), [1, 3]);
        assert_eq!(parse_list("0-2,5"), [0, 1, 2, 5]);
    }
}
