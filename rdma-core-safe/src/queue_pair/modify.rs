//! Taking an edge: defaults, checks, the verb, and its effect on the rings.

use nix::errno::Errno;

use super::handle::{Control, Inner, QueuePair};
use super::iwarp;
use super::query::QueuePairAttributes;
use super::transition::{Changes, Transition};
use crate::address::Path;
use crate::device::{LinkLayer, Port};
use crate::error::{Error, ErrorKind, Failed, Result};
use crate::memory::{Access, Claim};
use crate::queue::ring::{Gate, Stop};
use crate::soft;
use crate::state::{Any, Known, QueuePairState, Starts, State};
use crate::sys::{self, ibv_qp_attr_mask as Mask};
use crate::transport::Transport;
use crate::values::{Mtu, QueueKey};
use crate::work::MAX_LEN;

use QueuePairState::{Init, Reset, Rtr, Rts, Sqd, Sqe};

impl<T: Transport, S: Known> QueuePair<T, S> {
    /// Takes an edge that starts in this state. A failure gives the queue pair back.
    #[doc(alias = "ibv_modify_qp")]
    pub fn modify<From: State, To: Known>(
        self,
        edge: Transition<T, From, To>,
    ) -> Result<QueuePair<T, To>, Failed<Self>>
    where
        S: Starts<From, To>,
    {
        match self.0.modify(edge.0, From::VALUE, value::<To>()) {
            Ok(()) => Ok(self.cast()),
            Err(error) => Err(Failed::new(error, self)),
        }
    }
}

impl<T: Transport> QueuePair<T, Any> {
    /// Takes an edge, which must start in the device's real state. If not, the error names both.
    #[doc(alias = "ibv_modify_qp")]
    pub fn modify<From: State, To: Known>(&self, edge: Transition<T, From, To>) -> Result<()> {
        self.0.modify(edge.0, From::VALUE, value::<To>())
    }

    /// Stops it, so that once this has returned, nothing of its peer's can land or be read. That holds though the peer
    /// is dead, or its packets are still on their way.
    ///
    /// It ends in RESET, or on a device that [has none](crate::Quirks::reuses_queue_pairs), in ERR and flushed. Other
    /// queue pairs of its domain still reach the domain's memory.
    ///
    /// # Errors
    ///
    /// Soft-iWARP goes on sending the pages that a READ has asked for. So there it stops the queue pair, but is
    /// [`Unsupported`](ErrorKind::Unsupported) while any memory of the domain can be read.
    pub fn fence(&self) -> Result<()> {
        let context = self.0.context();
        match self.modify(Transition::to_reset()) {
            Err(error)
                if error.kind() == ErrorKind::Unsupported && !context.quirks().reuses_queue_pairs() => {}
            reset => reset?,
        }
        if context.quirks().outlasts_keys() && Claim::is_granted(&self.0.domain, Access::REMOTE_READ) {
            let message = format_args!(
                "cannot fence {}: it has stopped, but Soft-iWARP may still send what the peer had asked to READ; \
                 revoke the readable memory first",
                self.0.name()
            );
            return Err(context.error(ErrorKind::Unsupported, message));
        }
        Ok(())
    }

    /// Puts the state back into the type, if the device is in it.
    pub fn try_into_state<S: Known>(self) -> Result<QueuePair<T, S>, Failed<Self>> {
        let real = self.0.check_process().and_then(|()| self.0.query_or_recall(&self.0.control.lock()));
        let error = match real {
            Ok(real) if real.state == value::<S>() => return Ok(self.cast()),
            Ok(real) => self.0.context().error(
                ErrorKind::InvalidState,
                format!("{} is in {}, not {}", self.0.name(), real.state, value::<S>()),
            ),
            Err(error) => error,
        };
        Err(Failed::new(error, self))
    }
}

fn value<S: Known>() -> QueuePairState {
    S::VALUE.unwrap_or(QueuePairState::Unknown)
}

/// What the specification allows on an edge, and Linux refuses with no more than EINVAL.
fn refused_by_linux<T: Transport>(changes: &Changes, from: QueuePairState) -> Option<&'static str> {
    if (from, changes.raw.qp_state) == (Rts, Sqd as u32) {
        return Some("draining is unsupported by this device; stop posting, and wait for the completions");
    }
    if changes.alternate.as_ref().is_some_and(|(port, _)| port.link_layer() == LinkLayer::Ethernet) {
        return Some("alternate paths are unsupported on RoCE");
    }
    (from == Sqd && !T::RELIABLE && changes.path.is_some())
        .then_some("changing the path of a UC queue pair is unsupported; reset and reconnect it")
}

impl<T: Transport> Inner<T> {
    fn modify(&self, mut changes: Changes, from: Option<QueuePairState>, to: QueuePairState) -> Result<()> {
        self.check_process()?;
        let mut control = self.control.lock();
        if to == Reset {
            return self.reset(&mut control);
        }
        let mut real = self.query_or_recall(&control)?;
        if self.is_iwarp() && matches!(from, Some(Init | Rtr)) {
            // The connection can have come and gone by now. That shows afterwards, as on other transports.
            real.state = control.recalled_state.unwrap_or(Reset);
        }
        if from == Some(Reset) && control.port.is_none() && real.state == QueuePairState::Error {
            // On Soft-RoCE, an access error that raced our RESET can undo it.
            self.reset(&mut control)?;
            real = self.query_or_recall(&control)?;
        }
        let context = self.context();
        let refuse = |kind, cause: &dyn std::fmt::Display| {
            context
                .error(kind, format_args!("cannot move {} from {} to {to}: {cause}", self.name(), real.state))
        };
        match from {
            Some(from) if from != real.state => {
                let cause = match *self.fault.lock() {
                    Some(cause) => {
                        format!("this edge starts in {from}, but {}", cause.to_error(self.number.0))
                    }
                    None => format!("this edge starts in {from}"),
                };
                return Err(refuse(ErrorKind::InvalidState, &cause));
            }
            None if real.state == Reset => {
                return Err(refuse(ErrorKind::InvalidState, &"there is no such edge"));
            }
            Some(Sqd) if real.draining => {
                return Err(refuse(
                    ErrorKind::InvalidState,
                    &"it is still draining; wait until `query` says otherwise",
                ));
            }
            _ => {}
        }

        if let Some(cause) = self.is_iwarp().then(|| iwarp::refusal(&changes, to)).flatten() {
            return Err(refuse(ErrorKind::Unsupported, &cause));
        }
        let mut withheld = None;
        if changes.mask.contains(Mask::IBV_QP_ACCESS_FLAGS) {
            let access = Access::from_bits_retain(changes.raw.qp_access_flags).within(context.attributes());
            changes.raw.qp_access_flags = access.bits();
            if access.flushes_beyond(context.extended_attributes()) {
                return Err(refuse(ErrorKind::Unsupported, &"such flushes are unsupported by this device"));
            }
            if control.access & !access.bits() != 0 && !context.quirks().fences_by_access() {
                let cause =
                    "this device would ignore the loss of a right; revoke the memory, or fence the peer";
                return Err(refuse(ErrorKind::Unsupported, &cause));
            }
            let usable = if T::RELIABLE { Access::REMOTE } else { Access::REMOTE_WRITE };
            withheld = Claim::withhold(&self.domain, usable - access)
                .map_err(|error| refuse(error.kind(), &error))?;
        }
        if let Some(mut port) = changes.port.clone().or_else(|| control.port.clone()) {
            // The port's MTU and the slot of its address may have changed since the snapshot.
            if changes.port.is_some() || changes.path.is_some() || changes.mask.contains(Mask::IBV_QP_AV) {
                port = context.refresh_port(&port).map_err(|error| refuse(error.kind(), &error))?;
                changes.port = Some(port.clone());
            }
            self.add_defaults(&mut changes, &control, &port, &real, to);
            self.encode(&mut changes, &port).map_err(|error| refuse(error.kind(), &error))?;
        }
        changes.raw.qp_state = to as u32;
        if to == QueuePairState::Error {
            // First, because Soft-RoCE never flushes a receive that is posted after the verb.
            self.close_gates(Gate::Failed);
        }
        let taken = match self.is_iwarp() {
            true => self.take_iwarp_edge(&changes, &mut control, real.state, to),
            false => changes
                .peer_options
                .map_or(Ok(()), |options| self.take_vendor_options(options))
                .and_then(|()| self.verb(&mut changes.raw, changes.mask)),
        };
        taken.map_err(|errno| {
            match refused_by_linux::<T>(&changes, real.state).filter(|_| errno == Errno::EINVAL) {
                Some(cause) => refuse(ErrorKind::Unsupported, &cause),
                None => Error::os(format_args!("move {} from {} to {to}", self.name(), real.state), errno),
            }
            .caused_by(errno)
            .with_device(context)
        })?;
        if changes.mask.contains(Mask::IBV_QP_ACCESS_FLAGS) || to == QueuePairState::Error {
            control.withheld = withheld;
        }
        self.record(changes, &mut control, real.state, to);
        Ok(())
    }

    /// Fills in what the specification requires of an edge and the caller left out.
    fn add_defaults(
        &self,
        changes: &mut Changes,
        control: &Control,
        port: &Port,
        real: &QueuePairAttributes,
        to: QueuePairState,
    ) {
        let from = real.state;
        if from == Sqd && changes.port.is_some() {
            // The source GID is a part of the path.
            changes.path.get_or_insert(real.path.exactly());
        }
        let device = self.context().attributes();
        let mtu = changes.peer_mtu.map_or(port.mtu(), |peer| peer.min(port.mtu()));
        let mut default = |bit: Mask, set: &dyn Fn(&mut sys::ibv_qp_attr)| {
            if !changes.mask.contains(bit) {
                changes.mask |= bit;
                set(&mut changes.raw);
            }
        };
        if to == Rtr && !T::DATAGRAM {
            default(Mask::IBV_QP_PATH_MTU, &|raw| raw.path_mtu = mtu.code());
        }
        if to == Rtr && T::RELIABLE {
            default(Mask::IBV_QP_MIN_RNR_TIMER, &|raw| raw.min_rnr_timer = 12);
            default(Mask::IBV_QP_MAX_DEST_RD_ATOMIC, &|raw| {
                raw.max_dest_rd_atomic = device.default_responder_depth()
            });
        }
        if (from, to) == (Rtr, Rts) {
            default(Mask::IBV_QP_SQ_PSN, &|raw| raw.sq_psn = control.sequence);
        }
        if (from, to) == (Rtr, Rts) && T::RELIABLE {
            let depth = control.peer_responder_depth.unwrap_or(1).min(device.default_initiator_depth());
            default(Mask::IBV_QP_MAX_QP_RD_ATOMIC, &|raw| raw.max_rd_atomic = depth);
            default(Mask::IBV_QP_TIMEOUT, &|raw| raw.timeout = 14);
            default(Mask::IBV_QP_RETRY_CNT, &|raw| raw.retry_cnt = 6);
            default(Mask::IBV_QP_RNR_RETRY, &|raw| raw.rnr_retry = 7);
        }
    }

    /// Checks the attributes against the device, and encodes those that depend on the port.
    fn encode(&self, changes: &mut Changes, port: &Port) -> Result<()> {
        let context = self.context();
        let device = context.attributes();
        let raw = &mut changes.raw;
        context.check_port(port)?;
        let depths = [
            ("an initiator depth", raw.max_rd_atomic, device.max_initiator_depth),
            ("a responder depth", raw.max_dest_rd_atomic, device.max_responder_depth),
        ];
        // A limit of 0 may only be unset, so then the device judges.
        for (what, depth, limit) in depths.into_iter().filter(|&(.., limit)| limit != 0) {
            context.check_limit(what, depth.into(), limit)?;
        }
        if let Some(mtu) = Mtu::from_code(raw.path_mtu).filter(|&mtu| mtu > port.mtu()) {
            let message = format!(
                "the path's MTU is {}, but the limit of {port} is {}",
                mtu.bytes(),
                port.mtu().bytes()
            );
            return Err(Error::new(ErrorKind::LimitExceeded, message));
        }
        if let Some(key) = changes.partition_key {
            // SAFETY: the context is open.
            let index = unsafe { sys::ibv_get_pkey_index(context.raw(), port.number(), key.0.to_be()) };
            raw.pkey_index = index.try_into().map_err(|_| {
                Error::new(
                    ErrorKind::InvalidInput,
                    format_args!("P_Key {:#06x} is not in the table of {port}", key.0),
                )
            })?;
            changes.mask |= Mask::IBV_QP_PKEY_INDEX;
        }
        if let Some(path) = changes.path {
            raw.ah_attr = path.with_qos(changes.qos).completed(context, port)?.to_raw(port)?;
            changes.mask |= Mask::IBV_QP_AV;
        } else {
            // The route is the connection manager's, if there is one. Its level was derived from another class.
            let qos = if changes.qos.class.is_some() {
                context.complete_qos(port, changes.qos)?
            } else {
                changes.qos
            };
            Path::from_raw(&raw.ah_attr).with_qos(qos).write_qos(&mut raw.ah_attr);
        }
        if let Some((port, path)) = &changes.alternate {
            context.check_port(port)?;
            raw.alt_ah_attr = path.to_raw(port)?;
        }
        Ok(())
    }

    /// Remembers what an edge chose, and lets the rings take what the new state allows.
    fn record(&self, changes: Changes, control: &mut Control, from: QueuePairState, to: QueuePairState) {
        if changes.mask.contains(Mask::IBV_QP_QKEY) {
            control.queue_key = QueueKey(changes.raw.qkey);
        }
        if changes.mask.contains(Mask::IBV_QP_ACCESS_FLAGS) {
            control.access = changes.raw.qp_access_flags;
        }
        if changes.mask.contains(Mask::IBV_QP_SQ_PSN) {
            control.sequence = changes.raw.sq_psn;
        }
        if changes.mask.contains(Mask::IBV_QP_MAX_DEST_RD_ATOMIC) {
            control.responder_depth = Some(changes.raw.max_dest_rd_atomic);
        }
        if changes.mask.contains(Mask::IBV_QP_MAX_QP_RD_ATOMIC) {
            control.initiator_depth = Some(changes.raw.max_rd_atomic);
        }
        if let Some(port) = changes.port {
            let len = if T::DATAGRAM { port.mtu().bytes() } else { port.max_message_len() };
            self.sends.with_ring(|ring| ring.limits.len = len.min(MAX_LEN as usize) as u32);
            self.receive_ring()
                .with_ring(|ring| ring.on_infiniband = port.link_layer() == LinkLayer::InfiniBand);
            control.port = Some(port);
        }
        match (from, to) {
            (Reset, _) => {
                // A new one for each connection, so that an old one's packets are not accepted.
                control.sequence = fastrand::u32(..1 << 24);
                self.receives.with_ring(|ring| ring.set_gate(Gate::Open));
            }
            (Init, Rtr) => control.peer_responder_depth = changes.peer_responder_depth,
            (Rtr | Sqe, Rts) => {
                // The flushes of SQE would close the gate again if they were seen later.
                self.sends.queue.lock().drain();
                *self.fault.lock() = None;
                self.sends.with_ring(|ring| ring.set_gate(Gate::Open));
            }
            (Sqd, Rts) if self.context().quirks().needs_post_to_resume => {
                // SAFETY: the queue pair is alive, and only Soft-RoCE has that quirk.
                unsafe { soft::resume_held_sends(self.raw.as_ptr()) }
            }
            (_, QueuePairState::Error) if let Some(port) = &control.port => self.after_error(port),
            _ => {}
        }
    }

    fn reset(&self, control: &mut Control) -> Result<()> {
        self.close_gates(Gate::NotReady);
        if let Err(errno) = self.stop(control.port.as_ref()) {
            self.close_gates(Gate::Failed);
            control.withheld.take_if(|_| errno == Errno::EOPNOTSUPP);
            control.recalled_state = control.recalled_state.and(Some(QueuePairState::Error));
            let error = match errno {
                Errno::EOPNOTSUPP => {
                    let cause = "unsupported by this device; it is in ERR, so make a new one";
                    Error::new(
                        ErrorKind::Unsupported,
                        format_args!("cannot move {} to RESET: {cause}", self.name()),
                    )
                }
                errno => Error::os(format_args!("move {} to RESET", self.name()), errno),
            };
            return Err(error.caused_by(errno).with_device(self.context()));
        }
        for attached in [&self.sends, &self.receives] {
            // SAFETY: the verb succeeded, and nothing was posted since: the gates were closed
            // before it, and only a holder of `control` opens them.
            unsafe { attached.queue.lock().release_all(attached.index, Stop::Reset) };
        }
        *self.fault.lock() = None;
        control.port = None;
        control.responder_depth = None;
        control.access = 0;
        control.withheld = None;
        control.initiator_depth = None;
        Ok(())
    }
}
