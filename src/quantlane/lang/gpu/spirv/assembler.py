"""An assembler for the SPIR-V subset that the renderer emits. Enum values are from the spec."""

from array import array


def _parse_enum_table(text: str) -> dict[str, int]:
    return {
        name: int(value) for name, value in (assignment.split("=") for assignment in text.split())
    }


_OPCODES = _parse_enum_table("""
    Extension=10 ExtInstImport=11 ExtInst=12 MemoryModel=14 EntryPoint=15 ExecutionMode=16
    Capability=17 TypeVoid=19 TypeBool=20 TypeInt=21 TypeFloat=22 TypeVector=23 TypeArray=28
    TypeStruct=30 TypePointer=32 TypeFunction=33 ConstantTrue=41 ConstantFalse=42 Constant=43
    ConstantComposite=44 Function=54 FunctionEnd=56 Variable=59 Load=61 Store=62 AccessChain=65
    Decorate=71 MemberDecorate=72 CompositeConstruct=80 CompositeExtract=81 ConvertFToU=109
    ConvertFToS=110 ConvertSToF=111 ConvertUToF=112 UConvert=113 SConvert=114 FConvert=115
    ConvertUToPtr=120 Bitcast=124 SNegate=126 FNegate=127 IAdd=128 FAdd=129 ISub=130 FSub=131
    IMul=132 FMul=133 UDiv=134 SDiv=135 FDiv=136 UMod=137 LogicalEqual=164
    LogicalNotEqual=165 LogicalOr=166 LogicalAnd=167 LogicalNot=168 Select=169 IEqual=170
    INotEqual=171 UGreaterThan=172 SGreaterThan=173 UGreaterThanEqual=174 SGreaterThanEqual=175
    ULessThan=176 SLessThan=177 ULessThanEqual=178 SLessThanEqual=179 FOrdEqual=180
    FUnordNotEqual=183 FOrdLessThan=184 FOrdGreaterThan=186 FOrdLessThanEqual=188
    FOrdGreaterThanEqual=190 ShiftRightLogical=194 ShiftRightArithmetic=195 ShiftLeftLogical=196
    BitwiseOr=197 BitwiseXor=198 BitwiseAnd=199 Not=200 BitFieldInsert=201 BitFieldSExtract=202
    BitFieldUExtract=203 ControlBarrier=224 AtomicLoad=227 AtomicStore=228 AtomicIAdd=234
    AtomicAnd=240 AtomicOr=241 LoopMerge=246 SelectionMerge=247 Label=248 Branch=249
    BranchConditional=250 Return=253 GroupNonUniformShuffle=345 GroupNonUniformShuffleXor=346
    SDot=4450 TypeCooperativeMatrixKHR=4456 CooperativeMatrixLoadKHR=4457
    CooperativeMatrixStoreKHR=4458 CooperativeMatrixMulAddKHR=4459
""")
_CAPABILITIES = _parse_enum_table("""
    Shader=1 Float16=9 Int64=11 GroupNonUniformShuffle=65 StorageBuffer16BitAccess=4433
    StorageBuffer8BitAccess=4448 DenormPreserve=4464 SignedZeroInfNanPreserve=4466
    RoundingModeRTE=4467 VulkanMemoryModel=5345 PhysicalStorageBufferAddresses=5347
    DotProductInput4x8BitPacked=6018 DotProduct=6019 CooperativeMatrixKHR=6022
""")
_OPERAND_ENUMS = _parse_enum_table("""
    None=0 DontUnroll=2 PartialCount=256 Aligned=2 NonPrivatePointer=32 GLCompute=5
    PhysicalStorageBuffer64=5348 Vulkan=3 LocalSize=17 DenormPreserve=4459
    SignedZeroInfNanPreserve=4461 RoundingModeRTE=4462 Input=1 Workgroup=4 Function=7
    PushConstant=9 PhysicalStorageBuffer=5349 Block=2 BuiltIn=11 Offset=35 NoContraction=42
    NumWorkgroups=24 WorkgroupId=26 LocalInvocationId=27 PackedVectorFormat4x8Bit=0 RoundEven=2
    FAbs=4 SAbs=5 Exp=27 Log=28 Exp2=29 Sqrt=31 FMin=37 UMin=38 SMin=39 FMax=40 UMax=41 SMax=42
    Fma=50 UnpackHalf2x16=62
""")
_MAGIC = 0x07230203
_VERSION = 0x00010600
# Instructions without a result type. In all other instructions, the type precedes the result id.
_UNTYPED_OP_PREFIXES = ("OpType", "OpLabel", "OpExtInstImport")


def assemble(source: str) -> bytes:
    ids: dict[str, int] = {}
    words = array("I", [_MAGIC, _VERSION, 0, 0, 0])
    for line in source.splitlines():
        op, *tokens = line.split()
        if op.startswith("%"):
            result_id = op
            _, op, *tokens = tokens
            tokens.insert(0 if op.startswith(_UNTYPED_OP_PREFIXES) else 1, result_id)
        enum_values = _CAPABILITIES if op == "OpCapability" else _OPERAND_ENUMS
        instruction_offset = len(words)
        words.append(_OPCODES[op[2:]])
        for token in tokens:
            if token[0] == "%":
                words.append(ids.setdefault(token, len(ids) + 1))
            elif token[0] == '"':
                string_bytes = token[1:-1].encode()
                words.frombytes(string_bytes + bytes(4 - len(string_bytes) % 4))
            elif token[0].isalpha():
                words.append(sum(enum_values[flag] for flag in token.split("|")))
            else:
                words.append(int(token.removeprefix("!"), 0))
        words[instruction_offset] |= len(words) - instruction_offset << 16
    words[3] = len(ids) + 1
    return words.tobytes()
