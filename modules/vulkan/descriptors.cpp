// Fills every place of a descriptor set whenever ggml writes one.
//
// ggml reuses its sets, and writes only the places that the next shader reads. The others may still
// name a buffer that has been freed. Vulkan allows that, but Debian 12's software device
// (Mesa 22.3) follows them all, and crashes.

#include <algorithm>
#include <array>
#include <cstring>
#include <vulkan/vulkan_core.h>

namespace {

PFN_vkUpdateDescriptorSets update_in_driver;

VKAPI_ATTR void VKAPI_CALL update(VkDevice device, uint32_t write_count,
                                  const VkWriteDescriptorSet *writes, uint32_t copy_count,
                                  const VkCopyDescriptorSet *copies) {
    if (write_count != 1 || writes->dstBinding != 0 || writes->descriptorCount > PLACES_IN_A_SET ||
        writes->descriptorType != VK_DESCRIPTOR_TYPE_STORAGE_BUFFER) {
        return update_in_driver(device, write_count, writes, copy_count, copies);
    }
    std::array<VkDescriptorBufferInfo, PLACES_IN_A_SET> buffers;
    buffers.fill(writes->pBufferInfo[0]);
    std::copy_n(writes->pBufferInfo, writes->descriptorCount, buffers.begin());
    VkWriteDescriptorSet whole = *writes;
    whole.descriptorCount = buffers.size();
    whole.pBufferInfo = buffers.data();
    update_in_driver(device, 1, &whole, copy_count, copies);
}

} // namespace

// The linker sends ggml's lookups here, and gives the loader's own function the other name.
extern "C" PFN_vkVoidFunction __real_vkGetInstanceProcAddr(VkInstance instance, const char *name);

extern "C" PFN_vkVoidFunction __wrap_vkGetInstanceProcAddr(VkInstance instance, const char *name) {
    const PFN_vkVoidFunction found = __real_vkGetInstanceProcAddr(instance, name);
    if (!found || std::strcmp(name, "vkUpdateDescriptorSets") != 0) {
        return found;
    }
    update_in_driver = reinterpret_cast<PFN_vkUpdateDescriptorSets>(found);
    return reinterpret_cast<PFN_vkVoidFunction>(update);
}
