//! The x86-64 encodings that compiled chains use: VEX for AVX2, and EVEX for AVX-512.
//!
//! Only the first 16 vector registers are used, and memory is always addressed from `rax`.

/// A vector register, or the mask register of that number where an instruction takes one.
pub(super) type Register = u8;

/// The mask registers of a comparison's result, and of the lanes of a partial vector.
pub(super) const K_FLAGS: Register = 1;
pub(super) const K_LANES: Register = 2;

/// An instruction's mandatory prefix (none, 66 or F3), its opcode map (0F, 0F38 or 0F3A), and its opcode.
#[derive(Clone, Copy)]
pub(super) struct Opcode(u8, u8, u8);

macro_rules! opcodes {
    ($($name:ident = $prefix:literal, $map:literal, $byte:literal;)*) => {
        $(pub(super) const $name: Opcode = Opcode($prefix, $map, $byte);)*
    };
}

opcodes! {
    VMOVUPS_LOAD = 0, 1, 0x10;
    VMOVUPS_STORE = 0, 1, 0x11;
    VMOVLPS_STORE = 0, 1, 0x13;
    VSQRTPS = 0, 1, 0x51;
    VANDPS = 0, 1, 0x54;
    VANDNPS = 0, 1, 0x55;
    VORPS = 0, 1, 0x56;
    VXORPS = 0, 1, 0x57;
    VADDPS = 0, 1, 0x58;
    VMULPS = 0, 1, 0x59;
    VCVTDQ2PS = 0, 1, 0x5b;
    VCVTTPS2DQ = 2, 1, 0x5b;
    VSUBPS = 0, 1, 0x5c;
    VMINPS = 0, 1, 0x5d;
    VDIVPS = 0, 1, 0x5e;
    VMAXPS = 0, 1, 0x5f;
    VPUNPCKLDQ = 1, 1, 0x62;
    VPACKUSWB = 1, 1, 0x67;
    VCMPPS = 0, 1, 0xc2;
    VPSUBD = 1, 1, 0xfa;
    VPADDD = 1, 1, 0xfe;
    VCVTPH2PS = 1, 2, 0x13;
    VBROADCASTSS = 1, 2, 0x18;
    VPMOVSXBD = 1, 2, 0x21;
    VPACKUSDW = 1, 2, 0x2b;
    VPMOVZXBD = 1, 2, 0x31;
    VPMOVDB = 2, 2, 0x31;
    VPMOVZXWD = 1, 2, 0x33;
    VPMOVM2D = 2, 2, 0x38;
    VPMULLD = 1, 2, 0x40;
    VBLENDMPS = 1, 2, 0x65;
    VFMSUB231PS = 1, 2, 0xba;
    VFNMADD213PS = 1, 2, 0xac;
    VROUNDPS = 1, 3, 0x08;
    VEXTRACTF128 = 1, 3, 0x19;
    VCVTPS2PH = 1, 3, 0x1d;
    VBLENDVPS = 1, 3, 0x4a;
    SHIFT_WORDS = 1, 1, 0x72;
}

/// The direction of `SHIFT_WORDS`, which it has in place of a register.
#[derive(Clone, Copy)]
pub(super) enum Shift {
    Right = 2,
    Left = 6,
}

/// An instruction's last operand.
#[derive(Clone, Copy)]
pub(super) enum Operand {
    Register(Register),
    /// `[rax + rdx * size + offset]`, for a size of 0, 1, 2 or 4.
    Memory {
        size: usize,
        offset: usize,
    },
}

/// How much of a vector an instruction takes.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Part {
    Whole,
    /// The first 128 bits, in VEX.
    Low,
    /// The lanes in a mask register. The others are kept, or zeroed.
    Merging(Register),
    Zeroing(Register),
}

pub(super) struct Assembler {
    pub code: Vec<u8>,
    pub is_avx512: bool,
}

impl Assembler {
    /// An instruction by its fields: ModRM's register, `vvvv`, which is 0 if unused, and ModRM's other operand.
    pub fn encode(
        &mut self,
        opcode: Opcode,
        [first, second]: [Register; 2],
        last: Operand,
        part: Part,
    ) -> &mut Self {
        let Opcode(prefix, map, byte) = opcode;
        let base = if let Operand::Register(register) = last { register } else { 0 };
        // The registers' fourth bits, and `vvvv`, are inverted.
        let (high_bits, vvvv) = (!(first >> 3 << 7 | base >> 3 << 5), (!second & 15) << 3);
        if self.is_avx512 {
            let mask = match part {
                Part::Merging(mask) => mask,
                Part::Zeroing(mask) => 0x80 | mask,
                Part::Whole | Part::Low => 0,
            };
            self.code.extend([0x62, high_bits & 0xf0 | map, vvvv | 4 | prefix, 0x48 | mask, byte]);
        } else {
            self.code.extend([
                0xc4,
                high_bits & 0xe0 | map,
                vvvv | u8::from(part != Part::Low) << 2 | prefix,
                byte,
            ]);
        }
        self.modrm(first, last)
    }

    fn modrm(&mut self, register: u8, operand: Operand) -> &mut Self {
        let register = (register & 7) << 3;
        match operand {
            Operand::Register(other) => self.code.push(0xc0 | register | other & 7),
            // EVEX scales a displacement of 8 bits, but not one of 32.
            Operand::Memory { size, offset } => {
                let index = size.checked_ilog2().map_or(0x20, |scale| (scale as u8) << 6 | 0x10);
                self.code.extend([if offset == 0 { 0x04 } else { 0x84 } | register, index]);
                self.code.extend((offset as u32).to_le_bytes().into_iter().filter(|_| offset != 0));
            }
        }
        self
    }

    /// Ends an instruction with its immediate.
    pub fn with(&mut self, immediate: u8) {
        self.code.push(immediate);
    }

    pub fn unary(&mut self, opcode: Opcode, out: Register, x: Register) -> &mut Self {
        self.binary(opcode, out, 0, x)
    }

    pub fn binary(&mut self, opcode: Opcode, out: Register, a: Register, b: Register) -> &mut Self {
        self.encode(opcode, [out, a], Operand::Register(b), Part::Whole)
    }

    pub fn shift(&mut self, direction: Shift, out: Register, x: Register, bits: u8) {
        self.binary(SHIFT_WORDS, direction as u8, out, x).with(bits);
    }

    /// `prefetcht1`.
    pub fn prefetch(&mut self, address: Operand) {
        self.code.extend([0x0f, 0x18]);
        self.modrm(2, address);
    }

    /// `endbr64`, which marks the target of an indirect call.
    pub fn enter(&mut self) {
        self.code.extend([0xf3, 0x0f, 0x1e, 0xfa]);
    }

    /// `kmovw k2, ecx`.
    pub fn load_lane_mask(&mut self) {
        self.code.extend([0xc5, 0xf8, 0x92, 0xc1 | K_LANES << 3]);
    }

    /// `rcx = [rdi + stride]` and `rax = [rdi + start] + rsi * rcx`.
    pub fn point_at_row(&mut self, start: usize, stride: usize) {
        self.code.extend([0x48, 0x8b, 0x8f]);
        self.code.extend((stride as u32).to_le_bytes());
        self.code.extend([0x48, 0x89, 0xf0, 0x48, 0x0f, 0xaf, 0xc1, 0x48, 0x03, 0x87]);
        self.code.extend((start as u32).to_le_bytes());
    }

    /// `add rax, rcx`.
    pub fn next_row(&mut self) {
        self.code.extend([0x48, 0x01, 0xc8]);
    }

    pub fn ret(&mut self) {
        self.code.push(0xc3);
    }
}
