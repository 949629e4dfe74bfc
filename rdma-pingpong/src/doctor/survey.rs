//! Gathers the findings, as the JSON from which the text is made too.

use std::time::Duration;

use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};
use rdma_core_safe::cm::EventChannel;
use rdma_core_safe::{Context, LinkLayer, Port, PortState, SetupProblem, device_names, diagnose};
use serde_json::{Value, json};

use super::{ports, suite};

/// The checks of the self-test that every run makes.
const BASIC_CHECKS: [&str; 3] = ["async/send", "async/write", "async/read"];

pub(super) fn findings(timeout: Duration) -> Value {
    let names = device_names();
    let devices: Vec<_> = names.iter().flatten().map(|name| device(name, timeout)).collect();
    let ports = || devices.iter().flat_map(|device| device["ports"].as_array()).flatten();
    let has_passed = ports().any(|port| port["self_test"]["passed"] == true);
    let problem = (!has_passed).then(|| match diagnose() {
        Some(problem) => json!({"kind": kind(problem), "cause": problem.to_string(), "remedy": problem.remedy()}),
        None => {
            let test = ports().find_map(|port| port["self_test"]["error"].as_str());
            let opening = devices.iter().chain(ports()).find_map(|part| part["error"].as_str());
            let listing = names.as_ref().err().map(ToString::to_string);
            let cause = test.or(opening).or(listing.as_deref()).unwrap_or("no port is active");
            json!({"kind": if test.is_some() { "self_test_failed" } else { "other" }, "cause": cause, "remedy": null})
        }
    });
    // Queue pairs can be connected by hand without it, but nearly every program connects by address.
    let problem = problem.or_else(|| {
        let cause = format!("nothing can connect by address: {}", EventChannel::new().err()?);
        Some(json!({"kind": "no_connection_manager", "cause": cause, "remedy": null}))
    });
    let locked = getrlimit(Resource::RLIMIT_MEMLOCK).ok().map(|(soft, _)| soft);
    json!({
        "usable": problem.is_none(),
        "problem": problem,
        "locked_memory_limit": locked.filter(|&bytes| bytes != RLIM_INFINITY),
        "devices": devices,
    })
}

fn kind(problem: SetupProblem) -> &'static str {
    match problem {
        SetupProblem::NoKernelSupport => "no_kernel_support",
        SetupProblem::NoDevice => "no_device",
        SetupProblem::NoDeviceNodes => "no_device_nodes",
        SetupProblem::NoProvider => "no_provider",
        SetupProblem::NoPermission => "no_permission",
        SetupProblem::PortDown => "port_down",
        SetupProblem::NoLibrary => "no_library",
        SetupProblem::UnsupportedDevice => "unsupported_device",
        _ => "other",
    }
}

fn device(name: &str, timeout: Duration) -> Value {
    let context = match Context::open_named(name) {
        Ok(context) => context,
        Err(error) => return json!({"name": name, "error": error.to_string()}),
    };
    let attributes = context.attributes();
    let ports = (1..=attributes.ports).map(|number| match context.port(number) {
        Ok(found) => port(&context, &found, timeout),
        Err(error) => json!({"number": number, "error": error.to_string()}),
    });
    json!({
        "name": name,
        "guid": format!("{:016x}", attributes.guid),
        "firmware": attributes.firmware,
        "atomics": attributes.atomics,
        "iwarp": attributes.iwarp_transport,
        "limits": {
            "queue_pairs": attributes.max_queue_pairs,
            "queue_depth": attributes.max_queue_depth,
            "segments": attributes.max_segments,
            "completion_queue_depth": attributes.max_completions,
            "shared_receive_depth": attributes.max_shared_receive_depth,
            "memory_regions": attributes.max_regions,
            "memory_region_bytes": attributes.max_region_len,
            "initiator_depth": attributes.max_initiator_depth,
            "responder_depth": attributes.max_responder_depth,
            "multicast_groups": attributes.max_multicast_groups,
        },
        "ports": ports.collect::<Value>(),
    })
}

fn port(context: &Context, port: &Port, timeout: Duration) -> Value {
    let gids = port.gids().iter().map(|entry| {
        let default = port.gid().is_some_and(|chosen| chosen.index == entry.index);
        json!({"index": entry.index, "gid": entry.gid.to_string(), "kind": entry.kind.to_string(), "default": default})
    });
    let self_test = ports::can_send(port).then(|| {
        let error = BASIC_CHECKS.iter().find_map(|name| {
            let detail = suite::isolate(name, context, port.number(), timeout).detail?;
            Some(format!("self-test of {port}, {name}: {detail}"))
        });
        json!({"passed": error.is_none(), "error": error})
    });
    json!({
        "number": port.number(),
        "state": match port.state() {
            PortState::Down => "down",
            PortState::Init => "init",
            PortState::Armed => "armed",
            PortState::Active => "active",
            _ => "unknown",
        },
        "link_layer": match port.link_layer() {
            LinkLayer::InfiniBand => "InfiniBand",
            LinkLayer::Ethernet => "Ethernet",
            _ => "unknown",
        },
        "mtu": port.mtu().bytes(),
        "lid": port.lid().0,
        "max_message_bytes": port.max_message_len(),
        "gids": gids.collect::<Value>(),
        "self_test": self_test,
    })
}
