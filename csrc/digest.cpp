// Apart from the binding, so that a change to a kernel does not recompile that.
namespace fastproto {
const char* source_digest() { return FASTPROTO_SOURCE_DIGEST; }
}  // namespace fastproto
