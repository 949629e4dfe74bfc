//! Finds the name of a device's kernel driver.

use std::fs;
use std::path::Path;

use rdma_core_safe::Context;

pub(super) fn name(context: &Context) -> Option<String> {
    // Soft-RoCE has no hardware of its own, so sysfs names its interface's driver, or none.
    if context.attributes().is_soft_roce() {
        return Some("rdma_rxe".into());
    }
    if context.attributes().is_simulated() {
        return Some("simulated".into());
    }
    driver_of(&Path::new("/sys/class/infiniband").join(context.name()).join("device"))
}

/// The driver of a NIC's PCI function is usually its Ethernet driver, such as `ice`. The RDMA driver,
/// such as `irdma`, is then bound to an auxiliary device below it, such as `ice.roce.0`.
fn driver_of(hardware: &Path) -> Option<String> {
    let children = fs::read_dir(hardware).ok()?.flatten();
    let mut auxiliary = children.filter(|child| {
        matches!(child.file_name().to_string_lossy().split('.').nth(1), Some("rdma" | "roce" | "iwarp"))
    });
    let module = auxiliary.find_map(|child| link_name(&child.path().join("driver/module")));
    module.or_else(|| link_name(&hardware.join("driver")))
}

fn link_name(link: &Path) -> Option<String> {
    Some(fs::read_link(link).ok()?.file_name()?.to_string_lossy().into_owned())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn the_rdma_driver_is_preferred_to_the_ethernet_driver() {
        let hardware = std::env::temp_dir().join(format!("rdma-doctor-sysfs-{}", std::process::id()));
        let bind = |child: &str, module: &str| {
            fs::create_dir_all(hardware.join(child).join("driver")).unwrap();
            symlink(Path::new("/module").join(module), hardware.join(child).join("driver/module")).unwrap();
        };
        assert_eq!(driver_of(&hardware), None);
        bind("ice.eth.0", "other");
        symlink("../../bus/pci/drivers/ice", hardware.join("driver")).unwrap();
        assert_eq!(driver_of(&hardware).as_deref(), Some("ice"));
        bind("ice.roce.0", "irdma");
        assert_eq!(driver_of(&hardware).as_deref(), Some("irdma"));
        fs::remove_dir_all(hardware).unwrap();
    }
}
