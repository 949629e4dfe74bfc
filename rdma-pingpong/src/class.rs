//! The options that put a run's traffic in a class. They have perftest's names.

use rdma_async::Options;
use rdma_core_safe::{FlowLabel, Qos, ServiceLevel};

use crate::arguments::number;

#[derive(clap::Args, Clone, Copy, Debug)]
pub(crate) struct Class {
    /// The IP type of service, which is the DSCP times 4 [default: the administrator's]
    #[arg(short = 'T', long, visible_alias = "tos", value_name = "CLASS", value_parser = number::<u8>)]
    tclass: Option<u8>,
    /// The service level [default: the route's, or the class's]
    #[arg(short = 'S', long, value_name = "LEVEL", value_parser = service_level)]
    sl: Option<ServiceLevel>,
    /// The flow label, which chooses among equal routes
    #[arg(long = "flow_label", alias = "flow-label", value_name = "LABEL", value_parser = flow_label)]
    flow_label: Option<FlowLabel>,
}

fn service_level(text: &str) -> Result<ServiceLevel, String> {
    ServiceLevel::new(number(text)?).map_err(|error| error.to_string())
}

fn flow_label(text: &str) -> Result<FlowLabel, String> {
    FlowLabel::new(number(text)?).map_err(|error| error.to_string())
}

impl Class {
    pub(crate) fn qos(self) -> Qos {
        Qos { class: self.tclass, service_level: self.sl, flow_label: self.flow_label }
    }

    /// The library's default options, in this class.
    pub(crate) fn options(self) -> Options {
        let options = self.tclass.into_iter().fold(Options::new(), Options::type_of_service);
        let options = self.sl.into_iter().fold(options, Options::service_level);
        self.flow_label.into_iter().fold(options, Options::flow_label)
    }
}
