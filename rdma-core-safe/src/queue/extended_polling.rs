//! Creating and polling an extended completion queue.
//!
//! Timestamps can be read only through its own calls, and only those go without the lock on mlx5.

use std::ffi::c_int;
use std::ptr::NonNull;

use nix::errno::Errno;

use crate::device::{Context, ThreadDomain, Timestamp};
use crate::error::Result;
use crate::raw::Completion;
use crate::soft;
use crate::sys::extended::{self as raw, ibv_cq_ex};
use crate::sys::{self, ibv_wc_flags, ibv_wc_opcode, ibv_wc_status};

/// The most completions taken from the device at once.
pub(super) const BATCH: usize = 32;

/// The fields that a [`Completion`](crate::Completion) is made from.
const FIELDS: u32 = raw::IBV_WC_EX_WITH_BYTE_LEN
    | raw::IBV_WC_EX_WITH_IMM
    | raw::IBV_WC_EX_WITH_QP_NUM
    | raw::IBV_WC_EX_WITH_SRC_QP
    | raw::IBV_WC_EX_WITH_SLID
    | raw::IBV_WC_EX_WITH_SL
    | raw::IBV_WC_EX_WITH_DLID_PATH_BITS;

/// What is wanted of a completion queue that the classic call cannot give.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Extensions {
    pub(super) timestamps: bool,
    pub(super) single_threaded: bool,
}

impl Extensions {
    pub(super) fn step(self) -> &'static str {
        match self.timestamps {
            true => "create a completion queue with timestamps",
            false => "create a single-threaded completion queue",
        }
    }

    /// # Safety
    ///
    /// The channel is null or alive, and it and the thread domain are of this context. If the queue is to be
    /// single-threaded or in a thread domain, only one thread at a time may use it.
    pub(super) unsafe fn create(
        self,
        context: &Context,
        entries: usize,
        channel: *mut sys::ibv_comp_channel,
        vector: usize,
        threads: Option<&ThreadDomain>,
    ) -> Result<NonNull<sys::ibv_cq>> {
        let create = context.extended_verbs().create_cq_ex.ok_or_else(|| context.lacks(self.step()))?;
        let mut settings: raw::ibv_cq_init_attr_ex = sys::zeroed();
        settings.cqe = entries as u32;
        settings.channel = channel;
        settings.comp_vector = vector as u32;
        settings.wc_flags = FIELDS.into();
        if self.timestamps {
            // Some providers take the flag whether or not the device has a clock.
            context.clock()?;
            settings.wc_flags |= u64::from(raw::IBV_WC_EX_WITH_COMPLETION_TIMESTAMP);
        }
        if self.single_threaded {
            settings.comp_mask |= raw::IBV_CQ_INIT_ATTR_MASK_FLAGS;
            settings.flags = raw::IBV_CREATE_CQ_ATTR_SINGLE_THREADED;
        }
        if let Some(threads) = threads {
            settings.comp_mask |= raw::IBV_CQ_INIT_ATTR_MASK_PD;
            settings.parent_domain = threads.parent();
        }
        // SAFETY: the caller's promise, and the settings are valid for the call.
        let create = || sys::pointer(|| unsafe { create(context.raw(), &mut settings) });
        match crate::memory::with_locked_memory(create) {
            Ok(queue) => Ok(queue.cast()),
            // The size and the vector have been checked, so this is about a flag.
            Err(Errno::EINVAL) => Err(context.lacks(self.step())),
            Err(errno) => Err(context.refused_to_pin(self.step(), errno)),
        }
    }
}

type Read<T> = unsafe extern "C" fn(*mut ibv_cq_ex) -> T;

/// An extended queue's calls, and the timestamps of the batch that it last filled.
pub(super) struct Poller {
    queue: *mut ibv_cq_ex,
    start: unsafe extern "C" fn(*mut ibv_cq_ex, *mut raw::ibv_poll_cq_attr) -> c_int,
    /// `None` on Soft-RoCE, where it makes up endless completions before rdma-core 55, and unlocks twice before 59.
    next: Option<Read<c_int>>,
    end: Read<()>,
    queue_pair: Read<u32>,
    vendor_code: Read<u32>,
    opcode: Read<u32>,
    flags: Read<u32>,
    len: Read<u32>,
    immediate: Read<u32>,
    /// The flags with which a completion has an immediate or an invalidated key.
    word_flags: u32,
    source: Read<u32>,
    source_lid: Read<u32>,
    service_level: Read<u8>,
    path_bits: Read<u8>,
    timestamp: Option<Read<u64>>,
    timestamps: [u64; BATCH],
}

impl Poller {
    /// `None` if the provider has left out a call that it was asked for.
    ///
    /// # Safety
    ///
    /// `queue` was just made with these extensions, and must be alive whenever this is polled.
    pub(super) unsafe fn new(
        queue: *mut sys::ibv_cq,
        extensions: Extensions,
        is_soft_roce: bool,
    ) -> Option<Self> {
        let queue = queue.cast::<ibv_cq_ex>();
        // SAFETY: the caller's promise, so nobody else has it yet.
        let calls = unsafe { &*queue };
        let word_flags = (ibv_wc_flags::IBV_WC_WITH_IMM | ibv_wc_flags::IBV_WC_WITH_INV).0;
        Some(Self {
            queue,
            start: calls.start_poll?,
            next: if is_soft_roce { None } else { Some(calls.next_poll?) },
            end: calls.end_poll?,
            queue_pair: calls.read_qp_num?,
            vendor_code: calls.read_vendor_err?,
            opcode: calls.read_opcode?,
            flags: calls.read_wc_flags?,
            len: calls.read_byte_len?,
            immediate: calls.read_imm_data?,
            word_flags: if is_soft_roce { word_flags | soft::KEY_INVALIDATED } else { word_flags },
            source: calls.read_src_qp?,
            source_lid: calls.read_slid?,
            service_level: calls.read_sl?,
            path_bits: calls.read_dlid_path_bits?,
            timestamp: if extensions.timestamps { Some(calls.read_completion_ts?) } else { None },
            timestamps: [0; BATCH],
        })
    }

    pub(super) fn has_timestamps(&self) -> bool {
        self.timestamp.is_some()
    }

    /// That of a successful entry of the last batch.
    pub(super) fn timestamp(&self, index: u32) -> Option<Timestamp> {
        self.timestamp.map(|_| Timestamp(self.timestamps[index as usize]))
    }

    /// Does what `ibv_poll_cq` does.
    pub(super) fn poll(&mut self, out: &mut [Completion; BATCH]) -> c_int {
        let mut count = 0;
        while count < BATCH {
            // SAFETY: the promise of `new`. Only a poll that has started is read, continued and ended.
            unsafe {
                match sys::returned((self.start)(self.queue, &mut raw::ibv_poll_cq_attr { comp_mask: 0 })) {
                    Ok(()) => {}
                    Err(errno) if errno != Errno::ENOENT && count == 0 => return -1,
                    Err(_) => break,
                }
                loop {
                    self.timestamps[count] = self.read(&mut out[count].0);
                    count += 1;
                    if count == BATCH || self.next.is_none_or(|next| next(self.queue) != 0) {
                        break;
                    }
                }
                (self.end)(self.queue);
            }
            if self.next.is_some() {
                break;
            }
        }
        count as c_int
    }

    /// Describes the current completion in `out`, and returns its timestamp or 0.
    ///
    /// # Safety
    ///
    /// A poll has started with success, and has not ended.
    #[inline]
    unsafe fn read(&self, out: &mut sys::ibv_wc) -> u64 {
        let queue = self.queue;
        // SAFETY: the caller's promise. Each field is read only where the completion has it.
        unsafe {
            out.wr_id = (*queue).wr_id;
            out.status = (*queue).status;
            out.qp_num = (self.queue_pair)(queue);
            if out.status != ibv_wc_status::IBV_WC_SUCCESS {
                out.vendor_err = (self.vendor_code)(queue);
                return 0;
            }
            out.opcode = (self.opcode)(queue);
            out.vendor_err = 0;
            if out.opcode & ibv_wc_opcode::IBV_WC_RECV != 0 {
                out.byte_len = (self.len)(queue);
                out.wc_flags = (self.flags)(queue);
                if out.wc_flags & self.word_flags != 0 {
                    out.imm_data_invalidated_rkey_union.imm_data = (self.immediate)(queue);
                }
                out.src_qp = (self.source)(queue);
                out.slid = (self.source_lid)(queue) as u16;
                out.sl = (self.service_level)(queue);
                out.dlid_path_bits = (self.path_bits)(queue);
            }
            self.timestamp.map_or(0, |read| read(queue))
        }
    }
}
