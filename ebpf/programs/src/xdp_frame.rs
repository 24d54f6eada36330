//! A frame in XDP, read and written in place. Both objects use it.

use aya_ebpf::bindings::xdp_action::XDP_TX;
use aya_ebpf::bindings::xdp_md;
use aya_ebpf::helpers::generated::bpf_redirect;
use aya_ebpf::programs::XdpContext;
use bytemuck::Pod;
use core::ptr;

/// Only its first buffer is seen, so a frame of several seems cut short and is left to tc.
#[derive(Clone, Copy)]
pub struct XdpFrame(pub *mut xdp_md);

impl XdpFrame {
    #[inline(always)]
    pub fn new(context: &XdpContext) -> XdpFrame {
        XdpFrame(context.ctx)
    }

    #[inline(always)]
    pub fn link(self) -> u32 {
        // SAFETY: the kernel keeps a context valid while the program runs.
        unsafe { ptr::read_volatile(&raw const (*self.0).ingress_ifindex) }
    }

    #[inline(always)]
    fn bounds(self) -> [usize; 2] {
        // SAFETY: as for `link`.
        let fields = unsafe { [&raw const (*self.0).data, &raw const (*self.0).data_end] };
        // SAFETY: as for `link`.
        fields.map(|field| unsafe { ptr::read_volatile(field) } as usize)
    }

    #[inline(always)]
    pub fn length(self) -> u32 {
        let [start, end] = self.bounds();
        end.wrapping_sub(start) as u32
    }

    #[inline(always)]
    fn at<T: Pod>(self, offset: u32) -> Option<*mut T> {
        let [start, end] = self.bounds();
        let place = start + offset as usize;
        (place + size_of::<T>() <= end).then_some(place as *mut T)
    }

    #[inline(always)]
    pub fn get<T: Pod>(self, offset: u32) -> Option<T> {
        // SAFETY: the place is within the frame, and any bytes are a valid `T`. The verifier
        // refuses a misaligned access on a processor that minds it.
        self.at::<T>(offset).map(|place| unsafe { place.read() })
    }

    /// `None` if the frame is too short.
    #[inline(always)]
    pub fn set<T: Pod>(self, offset: u32, value: T) -> Option<()> {
        // SAFETY: as for `get`.
        self.at::<T>(offset).map(|place| unsafe { place.write(value) })
    }

    /// The verdict that sends the frame out by `link`.
    #[inline(always)]
    pub fn send(self, link: u32) -> u32 {
        if link == self.link() {
            return XDP_TX;
        }
        // SAFETY: the helper takes only numbers.
        unsafe { bpf_redirect(link, 0) as u32 }
    }
}
